"""Checkpoint to int4: `olive run` beside GenAI's model builder and llama.cpp, as whole commands."""

import json
import os
import sys
from argparse import Namespace
from pathlib import Path

from measure import Result, arguments, measure, read_through, row, scratch, script
from synthetic import checkpoint

import olive_ext
from olive_ext.common.units import format_size
from olive_ext.workflow.file import find_workflow, read_workflow

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.hub import Hub

REPO = "benchmarks/model"
DOWNLOAD = f"""import sys, concurrent.futures as futures, huggingface_hub as hub
list(futures.ThreadPoolExecutor(8).map(lambda name: hub.hf_hub_download({REPO!r}, name), sys.argv[1:]))"""


def evict(folder: Path) -> None:
    """Takes the model's files out of the page cache. A virtual machine's host may still hold them."""
    for path in folder.iterdir():
        if path.is_file():
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def olive_run(workflow: str, model: object) -> list:
    return [script("olive"), "run", "--config", workflow, "-m", model, "-o", "out"]


def peers(name: str, source: Path, options: Namespace) -> dict[str, list]:
    jobs = {}
    if name in options.genai:
        builder = [sys.executable, "-m", "onnxruntime_genai.models.builder"]
        jobs["GenAI's builder"] = [[*builder, "-i", source, "-o", "out", "-p", "int4", "-e", "dml"]]
    if options.llama_cpp and not name.startswith("70B"):
        root = options.llama_cpp.absolute()
        jobs["llama.cpp"] = [
            [sys.executable, root / "convert_hf_to_gguf.py", source, "--outfile", "f16.gguf"],
            [root / "build/bin/llama-quantize", "f16.gguf", "q4.gguf", "Q4_0"],
        ]
    return jobs


def first_build(source: Path, options: Namespace) -> Result:
    """With no loop compiled for this processor, as after an install."""
    for path in Path(olive_ext.__file__).parent.glob("weights/__pycache__/*.o"):
        path.unlink()
    read_through(source)
    with scratch(options.work) as folder:
        return measure(olive_run(options.workflows[0], source), cwd=folder, env={"NUMBA_CACHE_DIR": str(folder)})


def from_folder(name: str, source: Path, options: Namespace, *, cold: bool) -> None:
    first = first_build(source, options) if options.first_build and not cold else None
    jobs, ours = {w: [olive_run(w, source)] for w in options.workflows} | peers(name, source, options), None
    for tool, commands in jobs.items():
        results = []
        for _ in range(options.repeat if tool in options.workflows else 1):
            (evict if cold else read_through)(source)
            with scratch(options.work) as folder:
                results.append(measure(*commands, cwd=folder))
        result = sorted(results, key=lambda result: result.seconds)[len(results) // 2]
        ours = ours or result
        title = f"{name}, cold page cache" if cold else name
        row(title, tool, result, "" if result.failure else f"{result.seconds / ours.seconds:.1f}")
    if first and ours:
        row(name, f"{options.workflows[0]}, first after an install", first, f"{first.seconds / ours.seconds:.1f}")


def from_hub(name: str, source: Path, options: Namespace) -> None:
    """The Hub runs in this process, and so on the same cores. The last column is against the download."""
    hub, alone = Hub(), None
    hub.redirects, hub.rate, hub.latency = True, options.hub_rate * 1e6, 0.02
    names = list(hub.publish(REPO, source))
    probed = read_workflow(find_workflow(options.workflows[0])) | {"checkpoint": "stream"}
    unprobed = json.loads(json.dumps(probed))
    unprobed["passes"]["quantize"]["probe"] = False
    workflows = {"streamed": probed, "streamed, no probe": unprobed, "kept": probed | {"checkpoint": "keep"}}
    download = [sys.executable, "-c", DOWNLOAD, *names]
    for title, workflow in {"the download alone": None, **workflows}.items():
        hub.sent.clear()
        with scratch(options.work) as folder:
            (folder / "workflow.json").write_text(json.dumps(workflow))
            command = olive_run("workflow.json", REPO) if workflow else download
            result = measure(command, cwd=folder, env=hub.environment | {"HF_HOME": str(folder / "hf")})
        alone = alone or result
        figures = f"{result}, {format_size(hub.sent.total())} sent"
        row(f"{name}, a Hub at {options.hub_rate:g} MB/s", title, figures, f"{result.seconds / alone.seconds:.2f}")
    hub.stop()


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--models", nargs="+", default=["135M", "1.7B", "7B", "70B-3-layers"])
    parser.add_argument("--workflows", nargs="+", default=["llama_v2_dml"])
    parser.add_argument("--llama-cpp", type=Path, help="a llama.cpp checkout with build/bin/llama-quantize built")
    parser.add_argument("--genai", nargs="*", default=["135M", "1.7B"], help="the models to run GenAI's builder on")
    parser.add_argument("--repeat", type=int, default=3, help="runs of each of our workflows; the median is shown")
    parser.add_argument("--page-cache", nargs="*", choices=["warm", "cold"], default=["warm"], help="cold needs Linux")
    parser.add_argument("--first-build", action="store_true", help="add the first build after an install")
    parser.add_argument("--hub-rate", type=float, help="add builds from a Hub on loopback with this many MB a second")
    options = parser.parse_args()
    row("model", "tool", "time, peak memory", "time against the first")
    row(*["---"] * 4)
    for name in options.models:
        source = (Path(name) if Path(name).is_dir() else checkpoint(name, options.work)).absolute()
        for state in options.page_cache:
            from_folder(name, source, options, cold=state == "cold")
        if options.hub_rate:
            from_hub(name, source, options)


if __name__ == "__main__":
    main()
