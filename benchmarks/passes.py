"""Each pass on an ONNX model with over 2 GiB of external data, beside its stock twin or Optimum's merge_decoders.

Run it in an environment with the `optimum` extra.
"""

import json
import sys
from pathlib import Path

import onnxruntime
from measure import arguments, folder_size, measure, read_through, row, scratch, script
from synthetic import checkpoint

from olive_ext.common.units import format_size

_MERGE = "import sys; from optimum.onnx import merge_decoders; merge_decoders(*sys.argv[1:3], save_path='merged.onnx')"
_PAIR = ("decoder_model.onnx", "decoder_with_past_model.onnx")


def olive_run(folder: Path, kind: str, options: dict, source: Path, output: Path | str = "out") -> list:
    accelerator = {"device": "gpu", "execution_providers": ["CUDAExecutionProvider"]}
    workflow = {
        "passes": {"only": {"type": kind, **options}},
        "target": {"type": "LocalSystem", "accelerators": [accelerator]},
    }
    (folder / "w.json").write_text(json.dumps(workflow))
    return [script("olive"), "run", "--config", folder / "w.json", "-m", source, "-o", output]


def prepare(name: str, work: Path) -> tuple[Path, Path]:
    """Optimum's export, and our pair with a data file for each half, as Optimum stores its pairs."""
    source, export, pair = (
        checkpoint(name, work).absolute(),
        work.absolute() / f"{name}-export",
        work.absolute() / f"{name}-pair",
    )
    with scratch(work) as folder:
        if not export.exists():
            task = ["--task", "text-generation-with-past", "--no-post-process"]
            measure([sys.executable, "-m", "optimum.exporters.onnx", "-m", source, *task, export], cwd=folder)
        if not pair.exists():
            measure(olive_run(folder, "StreamingOnnxConversion", {"decoder_pair": True}, source, "both"), cwd=folder)
            split = "import sys, onnx_ir as ir; ir.save(ir.load(sys.argv[1]), sys.argv[2], external_data=sys.argv[3])"
            pair.mkdir()
            for part in _PAIR:
                measure([sys.executable, "-c", split, f"both/{part}", pair / part, f"{part}_data"], cwd=folder)
    return export, pair


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--model", default="1.7B-8-layers")
    parser.add_argument("--passes", nargs="+", default=["Optimization", "Quantization", "Merging"])
    options = parser.parse_args()
    export, pair = prepare(options.model, options.work)
    config = json.loads((export / "config.json").read_bytes())
    fuse = {"model_type": "gpt2", "num_heads": config["num_attention_heads"], "hidden_size": config["hidden_size"]}
    fuse |= {"float16": True, "use_gpu": False, "save_as_external_data": True}
    jobs = [
        ("StreamingOrtTransformersOptimization", "OrtTransformersOptimization", fuse, export),
        (
            "StreamingQuantization",
            "OnnxBlockWiseRtnQuantization",
            {"block_size": 32, "save_as_external_data": True},
            export,
        ),
        ("StreamingOptimumMerging", "merge_decoders", {}, pair),
    ]
    row("pass", "input", "ours", "peer", "peer's figures", "time against ours")
    row(*["---"] * 6)
    for ours, peer, settings, source in (job for job in jobs if job[0].endswith(tuple(options.passes))):
        results, given = [], source / "model.onnx" if source is export else source
        for kind in (ours, peer):
            read_through(source)
            with scratch(options.work) as folder:
                merge = [sys.executable, "-c", _MERGE, *(source / part for part in _PAIR)]
                command = merge if kind == "merge_decoders" else olive_run(folder, kind, settings, given)
                results.append(measure(command, cwd=folder))
                if kind == ours:
                    onnxruntime.InferenceSession(folder / "out/model.onnx", providers=["CPUExecutionProvider"])
                if not results[-1].failure and folder_size(folder) < folder_size(source) / 20:
                    results[-1].failure = "no model"
        ratio = "" if results[-1].failure else f"{results[-1].seconds / results[0].seconds:.1f}"
        row(ours, format_size(folder_size(source)), results[0], peer, results[-1], ratio)


if __name__ == "__main__":
    main()
