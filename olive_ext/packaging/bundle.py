"""What every package holds: the model without secrets, a copy of the runtime, and what that needs installed."""

from dataclasses import dataclass
from pathlib import Path

import olive_ext
from olive_ext.common.documents import dump_json
from olive_ext.common.versions import library_versions
from olive_ext.errors import OliveExtError
from olive_ext.formats.companions import Companion
from olive_ext.formats.configs import SECRET, SETTINGS, scrubbed_file
from olive_ext.formats.manifest import MANIFEST, Manifest
from olive_ext.formats.output_folder import OutputFolder
from olive_ext.hardware.devices import Device
from olive_ext.hardware.disk import disk_shortfalls
from olive_ext.providers.table import CPU, CUDA, WEBGPU, parse_provider
from olive_ext.runtime.devices import parse_device, placements
from olive_ext.runtime.folder import TEMPLATE, TOKENIZER, BuiltModel, read_folder
from olive_ext.runtime.tokenizer import Tokenizer

Files = dict[str, Companion]
_RUNTIME = (
    *("__init__", "errors", "runtime/*", "providers/*"),
    *(f"common/{name}" for name in ("__init__", "console", "documents", "files", "privacy", "process", "units")),
    *(f"formats/{name}" for name in ("__init__", "configs", "manifest", "memory", "paths", "spec", "tokenizer")),
    *("formats/template", "formats/wire"),
    *(f"hardware/{name}" for name in ("__init__", "devices", "gpus", "machine", "vulkan", "webgpu")),
    *(f"serve/{name}" for name in ("__init__", "ensemble", "fields", "service")),
    *(f"serve/{name}" for name in ("chat_completions", "choices", "log_probs", "sampling_fields")),
)
_LIBRARIES = (
    "jinja2>=3.1.6,<4",
    "llguidance>=1.9,<2",
    "nvidia-ml-py",
    "psutil>=6",
    "pydantic>=2.8,<3",
    "tokenizers>=0.22,<1",
    "xxhash>=3",
)


@dataclass(frozen=True)
class Bundle:
    folder: BuiltModel
    devices: list[Device]

    @classmethod
    def of(cls, location: str, provider: str | None, devices: str | None) -> Bundle:
        folder = read_folder(location)
        if not folder.manifest.files:
            raise OliveExtError(
                f"{folder.path} has no {MANIFEST}, so its files are not known. Build it with olive-ext."
            )
        Tokenizer(folder)
        if devices is None and provider is None and folder.spec.staged and folder.spec.provider is not CPU:
            raise OliveExtError(f"{folder.path} is split. Name the server's devices, as in --devices cuda:0,cuda:1.")
        chosen = provider or (None if devices else folder.spec.built_for)
        named = (
            [parse_provider(chosen)]
            if chosen
            else [parse_device(one).provider for one in (devices or "cpu").split(",")]
        )
        if any(one.system for one in named):
            raise OliveExtError(
                "Triton and Azure ML run on Linux, which has no DirectML. Build with llama_v2_cuda or llama_v2_cpu, "
                "or give --provider cuda to run this build there."
            )
        if WEBGPU in named:
            raise OliveExtError(
                "The images of Triton and Azure ML have no Vulkan driver for WebGPU. Build with llama_v2_cuda or "
                "llama_v2_cpu."
            )
        return cls(folder, next(placements(folder, chosen, None, devices)))

    @property
    def gpus(self) -> int:
        return max(((device.index or 0) + 1 for device in self.devices if device.provider is CUDA), default=0)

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
        devices = [
            device.provider.kind + ("" if device.index is None else f":{device.index}") for device in self.devices
        ]
        files |= {name: Path(__file__).with_name(entry).read_bytes(), "settings.json": dump_json({"devices": devices})}
        return {f"{place}/{name}": Companion.of_bytes(content) for name, content in files.items()}

    def model(self, place: str) -> Files:
        """Only what the build wrote, and so nothing else that the user keeps in the folder."""
        folder, manifest = self.folder, self.folder.manifest
        fixed = {name: manifest.files[name] for name in manifest.fixed_files}
        files = {name: Companion.verified_copy(folder.path / name, entry) for name, entry in fixed.items()}
        texts = (name for name in (*manifest.files, TEMPLATE, TOKENIZER) if name not in fixed)
        files |= {
            n: Companion.of_bytes(_without_secrets(folder.path / n)) for n in texts if (folder.path / n).is_file()
        }
        folder.require_unchanged()
        facts = {"provider": manifest.provider, "spec": folder.spec.model_dump(mode="json")}
        files[MANIFEST] = Companion.of_bytes(dump_json(Manifest(folder.path, fixed, facts).to_json()))
        return {f"{place}/{name}": file for name, file in files.items()}


def _without_secrets(path: Path) -> bytes:
    content = scrubbed_file(path.read_bytes(), str(path)) if path.name in SETTINGS else path.read_bytes()
    if path.name != TOKENIZER and SECRET.search(content.decode(errors="replace")):
        raise OliveExtError(f"{path} holds what looks like an access token or a password. Remove it, and build again.")
    return content


def write_package(files: Files, model: Path, output: Path) -> None:
    if output.resolve() == model.resolve() or Manifest.of(output).provider:
        raise OliveExtError(f"{output} holds a built model, which the package would replace. Choose another -o.")
    folder = OutputFolder(output)
    with folder.held():
        folder.refuse_clashes(files, model.iterdir())
        if shortfalls := disk_shortfalls([(output, sum(file.size for file in files.values()))]):
            raise OliveExtError(shortfalls[0])
        with folder.staging(files):
            folder.commit({}, {})
