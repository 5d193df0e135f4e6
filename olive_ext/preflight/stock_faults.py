"""Olive's own passes that cannot run with what is installed, and the way out."""

from importlib.machinery import PathFinder
from pathlib import Path

MIGRATE = "Rewrite the workflow with `olive-ext migrate WORKFLOW -o NEW`"
MIGRATED = (
    *("modelbuilder", "onnxconversion", "optimumconversion", "orttransformersoptimization", "optimummerging"),
    *("quarot", "selectivemixedprecision", "gptq", "rtn", "graphsurgeries"),
    *("onnxblockwisertnquantization", "onnxkquantquantization"),
)


def _model_builder() -> str | None:
    spec = PathFinder.find_spec("onnxruntime_genai")
    if spec and spec.origin and Path(spec.origin).with_name("models").joinpath("quantized_model.py").is_file():
        return None
    return "needs a release of onnxruntime-genai with the module that it patches, such as 0.14.1"


def why_it_cannot_run(pass_type: str) -> str | None:
    """With the remedy."""
    match pass_type:
        case "ModelBuilder":
            reason = _model_builder()
        case "OptimumConversion":
            reason = None if PathFinder.find_spec("optimum") else "needs the extra `optimum`"
        case "OptimumMerging":
            reason = "fails on every input in Olive 0.13"
        case _:
            reason = None
    return reason and f"Olive's own {pass_type} {reason}. {MIGRATE}, whose passes run as things are."
