"""What every package holds: the model without secrets, a copy of the runtime, and what that needs installed."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import olive_ext
from olive_ext.common.documents import dump_json, parse_json
from olive_ext.common.versions import library_versions
from olive_ext.errors import OliveExtError
from olive_ext.formats.companions import Companion
from olive_ext.formats.manifest import FORMAT, MANIFEST, damage_in, model_files, read_manifest
from olive_ext.formats.output_folder import ModelFolder
from olive_ext.hardware.disk import disk_shortfalls
from olive_ext.runtime.devices import Device, placements, provider_kind
from olive_ext.runtime.folder import Folder, read_folder
from olive_ext.runtime.tokenizer import Tokenizer
from olive_ext.weights.blob import LocalFile

Files = dict[str, Companion]
_RUNTIME = (
    *("__init__", "console", "documents", "errors", "manifest", "privacy", "stamps", "units", "runtime/*"),
    *("hardware/__init__", "hardware/gpus", "hardware/machine"),
    *("serve/__init__", "serve/ensemble", "serve/fields", "serve/service"),
)
_LIBRARIES = ("jinja2>=3.1.6,<4", "nvidia-ml-py", "psutil>=6", "pydantic>=2.8,<3", "tokenizers>=0.22,<1", "xxhash>=3")
# Some versions of transformers saved the arguments that a model was loaded with.
_PRIVATE_KEY = re.compile(r"(use_auth_|auth_|hf_|access_)?token|api_key|password|_?name_or_path|cache_dir|\w+_file")
_SECRET = re.compile(rb"\bhf_[A-Za-z0-9]{30,}|://[^/\s:@\"]+:[^/\s@\"]+@")
_SETTINGS = ("config.json", "generation_config.json", "tokenizer_config.json")


@dataclass(frozen=True)
class Bundle:
    folder: Folder
    devices: list[Device]

    @classmethod
    def of(cls, location: str, provider: str | None, devices: str | None) -> "Bundle":
        folder = read_folder(location)
        if not model_files(folder.path):
            raise OliveExtError(
                f"{folder.path} has no {MANIFEST}, so its files are not known. Build it with olive-ext."
            )
        Tokenizer(folder.path)
        if devices is None and provider is None and len(folder.stages) > 1 and folder.built_for != "cpu":
            raise OliveExtError(f"{folder.path} is split. Name the server's devices, as in --devices cuda:0,cuda:1.")
        chosen = provider or (None if devices else folder.built_for)
        if (chosen and provider_kind(chosen) == "dml") or "dml" in (devices or ""):
            raise OliveExtError(
                "Triton and Azure ML run on Linux, which has no DirectML. Build with llama_v2_cuda or llama_v2_cpu, "
                "or give --provider cuda to run this build there."
            )
        return cls(folder, next(placements(folder, chosen, None, devices)))

    @property
    def gpus(self) -> int:
        return max(((device.index or 0) + 1 for device in self.devices if device.kind == "cuda"), default=0)

    def requirements(self) -> list[str]:
        versions = library_versions()
        installed = next((version for name, version in versions.items() if name.startswith("onnxruntime")), None)
        runtime = "onnxruntime-gpu[cuda,cudnn]" if self.gpus else "onnxruntime"
        return [f"{runtime}~={'.'.join(installed.split('.')[:2])}.0" if installed else f"{runtime}>=1.24", *_LIBRARIES]

    def code(self, place: str, entry: str, name: str) -> Files:
        """The script `entry` as `name`, beside the runtime and the devices that it is to use."""
        root = Path(olive_ext.__file__).parent
        sources = (path for pattern in _RUNTIME for path in sorted(root.glob(f"{pattern}.py")))
        files = {f"olive_ext/{path.relative_to(root).as_posix()}": path.read_bytes() for path in sources}
        devices = [device.kind + ("" if device.index is None else f":{device.index}") for device in self.devices]
        files |= {name: Path(__file__).with_name(entry).read_bytes(), "settings.json": dump_json({"devices": devices})}
        return {f"{place}/{name}": Companion.of_bytes(content) for name, content in files.items()}

    def model(self, place: str) -> Files:
        """Only what the build wrote, and so nothing else that the user keeps in the folder."""
        home, files, large = self.folder.path, {}, {}
        for name, entry in model_files(home).items():
            if name.endswith((".onnx", ".data")):
                files[name], large[name] = Companion.copy_of(LocalFile(home / name)), entry
            elif (home / name).is_file():
                files[name] = Companion.of_bytes(_without_secrets(home / name))
        if damage := damage_in(home, large):
            raise OliveExtError(f"{damage} since it was built. Build it again.")
        if (home / "chat_template.jinja").is_file():
            files["chat_template.jinja"] = Companion.of_bytes(_without_secrets(home / "chat_template.jinja"))
        provider = read_manifest(home / MANIFEST).get("provider")
        files[MANIFEST] = Companion.of_bytes(dump_json({"format": FORMAT, "provider": provider, "files": large}))
        return {f"{place}/{name}": file for name, file in files.items()}


def _scrubbed(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {k: _scrubbed(v) for k, v in value.items() if not (isinstance(v, str) and _PRIVATE_KEY.fullmatch(k))}


def _without_secrets(path: Path) -> bytes:
    content = path.read_bytes()
    content = dump_json(_scrubbed(parse_json(content, str(path)))) if path.name in _SETTINGS else content
    if path.name != "tokenizer.json" and _SECRET.search(content):
        raise OliveExtError(f"{path} holds what looks like an access token or a password. Remove it, and build again.")
    return content


def write_package(files: Files, model: Path, output: Path) -> None:
    if output.resolve() == model.resolve() or any(
        name.count("/") == 0 for name in model_files(output) if name.endswith(".onnx")
    ):
        raise OliveExtError(f"{output} holds a built model, which the package would replace. Choose another -o.")
    folder = ModelFolder(output)
    with folder.held():
        folder.refuse_clashes(files, model.iterdir())
        if shortfalls := disk_shortfalls([(output, sum(file.size for file in files.values()))]):
            raise OliveExtError(shortfalls[0])
        with folder.staging(files):
            folder.commit({}, {})
