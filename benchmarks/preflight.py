"""The preflight's estimates beside what the runs then take. --stock needs the `optimum` extra."""

import json
import subprocess
from pathlib import Path

from measure import arguments, folder_size, measure, row, scratch, script
from synthetic import checkpoint

from olive_ext.common.units import format_size

_EXTERNAL = {"save_as_external_data": True}
_CONVERT = {"type": "StreamingOnnxConversion"}
STOCK = {
    "OnnxConversion": [{"type": "OnnxConversion", "use_dynamo_exporter": True, "torch_dtype": "float32", **_EXTERNAL}],
    "OptimumConversion": [{"type": "OptimumConversion", "extra_args": {"task": "text-generation-with-past"}}],
    "OrtTransformersOptimization": [_CONVERT, {"type": "OrtTransformersOptimization", **_EXTERNAL}],
    "OnnxBlockWiseRtnQuantization": [_CONVERT, {"type": "OnnxBlockWiseRtnQuantization", **_EXTERNAL}],
    "OnnxFloatToFloat16": [_CONVERT, {"type": "OnnxFloatToFloat16", **_EXTERNAL}],
}


def compare(model: str, label: str, workflow: str, source: Path, folder: Path) -> None:
    job = ["--config", workflow, "-m", str(source), "-o", "out"]
    asked = [script("olive-ext"), "preflight", *job, "--json"]
    estimate = json.loads(subprocess.run(asked, cwd=folder, capture_output=True, check=False).stdout)
    planning = measure(asked, cwd=folder).seconds
    result = measure([script("olive"), "run", *job], cwd=folder)
    disk = folder_size(folder)
    memory = f"{format_size(estimate['memory'])} / {result.failure or format_size(result.peak)}"
    sizes = f"{format_size(estimate['disk'])} / {format_size(disk)}"
    ratios = f"{estimate['memory'] / result.peak:.2f}", f"{estimate['disk'] / disk:.3f}"
    row(model, label, memory, ratios[0], sizes, ratios[1], f"{planning:.1f} s")


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--models", nargs="*", default=["135M", "1.7B", "70B-3-layers"])
    parser.add_argument("--workflows", nargs="*", default=["llama_v2_dml", "llama_v2_dml_fp16"])
    parser.add_argument("--stock", nargs="*", default=[], choices=list(STOCK))
    options = parser.parse_args()
    row("model", "workflow", "memory: estimate / peak", "ratio", "disk: estimate / used", "ratio", "preflight")
    row(*["---"] * 7)
    for name in options.models:
        source = checkpoint(name, options.work).absolute()
        for workflow in options.workflows:
            with scratch(options.work) as folder:
                compare(name, workflow, workflow, source, folder)
        for kind in options.stock:
            with scratch(options.work) as folder:
                (folder / "w.json").write_text(json.dumps({"passes": dict(enumerate(STOCK[kind]))}))
                compare(name, kind, "w.json", source, folder)
    if options.workflows:
        source = checkpoint("70B-empty", options.work).absolute()
        with scratch(options.work) as folder:
            command = [script("olive-ext"), "preflight", options.workflows[0], "-m", source]
            print(f"\nThe whole preflight command for 70B's shape: {measure(command, cwd=folder)}")


if __name__ == "__main__":
    main()
