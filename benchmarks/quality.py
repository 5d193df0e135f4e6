"""The KL divergence and the size of our builds and of llama.cpp's, on prose, code and chat.

Both sides see the same windows of 512 tokens, and score the second half of each against their own unquantized model.
"""

import argparse
import inspect
import json
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import snapshot_download
from measure import arguments, folder_size, measure, row, script

from olive_ext.common.units import MIB
from olive_ext.layerwise.texts import WINDOW, read_text

MODELS = "HuggingFaceTB/SmolLM2-360M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM3-3B"
Texts = dict[Path, int]
"""Each file, and how many of its tokens count."""


def write_texts(prose: Path, tokens: int, folder: Path) -> Texts:
    contents = {
        "prose": (read_text(prose, tokens), tokens),
        "code": (inspect.getsource(argparse)[12_000:], 2 * WINDOW),
        "chat": (read_text(Path(__file__).with_name("chat.jsonl"), tokens), 2 * WINDOW),
    }
    for name, (text, _) in contents.items():
        (folder / f"{name}.txt").write_text(text, "utf-8", newline="")
    return {folder / f"{name}.txt": count for name, (_, count) in contents.items()}


def run(*command: object, cwd: Path) -> str:
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True, errors="replace")
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout


def ours(workflow: str, source: Path, texts: Texts, folder: Path) -> Iterator[object]:
    name = Path(workflow).stem
    cost = measure([script("olive-ext"), "run", workflow, "-m", source, "-o", name], cwd=folder)
    yield from (name, f"{folder_size(folder / name) / MIB:.1f}")
    for text, tokens in texts.items():
        asked = "evaluate", name, "--reference", source, "--text", text, "--tokens", tokens, "--json"
        yield "{value:.4f} ± {error:.4f}".format(**json.loads(run(script("olive-ext"), *asked, cwd=folder))["kl"])
    yield cost


class LlamaCpp:
    """Its files stay in the work folder, so that another run repeats nothing."""

    def __init__(self, root: Path, source: Path, folder: Path, threads: int) -> None:
        self.programs, self.folder, self.threads = root / "build/bin", folder, threads
        self.make("original.gguf", sys.executable, root / "convert_hf_to_gguf.py", source, "--outfile", "partial.gguf")

    def make(self, name: str, *command: object) -> None:
        if not (self.folder / name).exists():
            run(*command, cwd=self.folder)
            (self.folder / "partial.gguf").rename(self.folder / name)

    def reading(self, program: str, model: str, text: Path, tokens: int) -> list[object]:
        settings = "-c", WINDOW, "-b", WINDOW, "--chunks", tokens // WINDOW, "-t", self.threads
        return [self.programs / program, "-m", model, "-f", text, "--no-escape", *settings]

    def divergence(self, model: str, text: Path, tokens: int) -> str:
        base, log = f"{text.stem}-{tokens}.logits", self.folder / f"{model}-{text.stem}-{tokens}.log"
        if not log.exists():
            original = self.reading("llama-perplexity", "original.gguf", text, tokens)
            self.make(base, *original, "--kl-divergence-base", "partial.gguf")
            own = self.reading("llama-perplexity", model, text, tokens)
            log.write_text(run(*own, "--kl-divergence-base", base, "--kl-divergence", cwd=self.folder), "utf-8")
        value, error = re.findall(r"Mean\s+KLD:\s*(\S+) ±\s*(\S+)", log.read_text("utf-8"))[0]
        return f"{float(value):.4f} ± {float(error):.4f}"

    def q4_k_m(self, texts: Texts, importance: Path | None) -> Iterator[object]:
        name, weighing = "weighted.gguf" if importance else "q4_k_m.gguf", []
        if importance:
            reading = self.reading("llama-imatrix", "original.gguf", importance, 16 * WINDOW)
            self.make("importance.gguf", *reading, "--no-ppl", "-o", "partial.gguf")
            weighing = ["--imatrix", "importance.gguf"]
        self.make(
            name, self.programs / "llama-quantize", *weighing, "original.gguf", "partial.gguf", "Q4_K_M", self.threads
        )
        yield "Q4_K_M" + ", importance matrix" * bool(importance)
        yield f"{(self.folder / name).stat().st_size / MIB:.1f}"
        yield from (self.divergence(name, text, tokens) for text, tokens in texts.items())
        yield ""


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("prose", type=Path, help="such as WikiText-2's test text")
    parser.add_argument("--tokens", type=int, default=8 * WINDOW, help="of the prose; code and chat have 1,024 each")
    parser.add_argument("--models", nargs="+", default=MODELS, help="Hub ids or folders")
    parser.add_argument("--workflows", nargs="*", default=["llama_v2_dml", "llama_v2_cpu"])
    parser.add_argument("--llama-cpp", type=Path, help="a checkout with llama-quantize, -perplexity and -imatrix built")
    parser.add_argument("--importance", type=Path, help="a text from which llama.cpp also makes an importance matrix")
    parser.add_argument("--threads", type=int, default=2, help="for llama.cpp")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    texts = write_texts(options.prose, options.tokens, options.work.absolute())
    row("model", "build", "MiB", *(text.stem for text in texts), "cost")
    row(*["---"] * (4 + len(texts)))
    for model in options.models:
        files = ["*.json", "*.txt", "*.jinja", "*.safetensors"]
        source = Path(model if Path(model).is_dir() else snapshot_download(model, allow_patterns=files)).absolute()
        folder = options.work.absolute() / f"quality-{Path(model).name}"
        folder.mkdir(exist_ok=True)
        for workflow in options.workflows:
            row(Path(model).name, *ours(workflow, source, texts, folder))
        if options.llama_cpp:
            peer = LlamaCpp(options.llama_cpp.absolute(), source, folder, options.threads)
            for importance in dict.fromkeys([None, options.importance and options.importance.absolute()]):
                row(Path(model).name, *peer.q4_k_m(texts, importance))


if __name__ == "__main__":
    main()
