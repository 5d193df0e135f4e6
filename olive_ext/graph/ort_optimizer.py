"""Runs ONNX Runtime's transformer optimizer on a graph that the builder did not make, without its large weights."""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as ir_passes

from olive_ext.common.privacy import import_onnxruntime
from olive_ext.common.process import quietly
from olive_ext.common.units import KIB
from olive_ext.errors import OliveExtError, nearest
from olive_ext.graph.after_fusion import (
    expand_relative_bias,
    give_attention_a_bias,
    standardize_norms,
    use_grouped_query,
)
from olive_ext.graph.deferred import deferred_weights
from olive_ext.graph.emit import MICROSOFT, prune, recipe_of
from olive_ext.graph.fold import fold_weights
from olive_ext.graph.fusion_options import make_fusion_options
from olive_ext.graph.precision import is_float16
from olive_ext.providers.table import CPU, Provider
from olive_ext.weights.onnx_reader import gather_weights
from olive_ext.weights.skeleton import Skeleton, token_of

# Which of the optimizer's model types suits a config's, where the two differ. Any other gets BERT's general fusions.
_MODEL_TYPES = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "gpt_neox", "gptj", "gpt-j"), "gpt2"),
    **dict.fromkeys(("whisper", "mbart", "marian"), "bart"),
    **dict.fromkeys(("mt5", "umt5"), "t5"),
    "phi": "bert",  # the optimizer's "phi" rebuilds one particular export from its functions
}
# These rewrites hide patterns from the fusions that follow.
_HARMFUL = [
    "MatMulScaleFusion",
    "MatMulAddFusion",
    "MatmulTransposeFusion",
    "GemmActivationFusion",
    "BiasSoftmaxFusion",
]
_READ_IN = 64 * KIB
"""Biases and norm weights up to this size are given to the optimizer as they are."""


@dataclass(frozen=True)
class OptimizerOptions:
    model_type: str | None
    num_heads: int
    num_key_value_heads: int
    hidden_size: int
    options: Mapping[str, Any]
    level: int | None
    only_level: bool
    use_gqa: bool

    def completed_from(self, config: Mapping[str, Any]) -> OptimizerOptions:
        def first(*keys: str) -> int:
            return next((config[key] for key in keys if isinstance(config.get(key), int)), 0)

        from_config = _MODEL_TYPES.get(config.get("model_type", ""), config.get("model_type"))
        heads = self.num_heads or first(
            "num_attention_heads", "num_heads", "n_head", "n_heads", "encoder_attention_heads"
        )
        # The optimizer means the width of the joined heads, which need not be the model's.
        width = heads * first("d_kv", "head_dim") or first("hidden_size", "d_model", "n_embd", "dim")
        if self.hidden_size and (not heads or self.hidden_size % heads):
            raise OliveExtError(
                f"'hidden_size' is the width of all attention heads together, so it needs a 'num_heads' that divides "
                f"{self.hidden_size}{f', not {heads}' if heads else ''}. Correct them, or remove both."
            )
        if self.num_heads and width % heads and not self.hidden_size:
            raise OliveExtError(f"'num_heads' is {heads}, which does not divide the model's width of {width}.")
        return replace(
            self,
            model_type=self.model_type or (from_config if from_config in _optimizer().MODEL_TYPES else "bert"),
            num_heads=heads,
            num_key_value_heads=self.num_key_value_heads or first("num_key_value_heads"),
            hidden_size=self.hidden_size or (width if heads and not width % heads else 0),  # 0 is read off the graph
        )


def _optimizer() -> Any:
    make_fusion_options("bert", {})  # which explains a missing ONNX Runtime
    from onnxruntime.transformers import optimizer

    return optimizer


def _apply_level(skeleton: Skeleton, level: int, only_level: bool) -> None:
    runtime = import_onnxruntime()
    assert runtime is not None
    levels = runtime.GraphOptimizationLevel
    options = runtime.SessionOptions()
    # The level above "extended" only adds layouts for convolutions, which tie a file to one processor.
    options.graph_optimization_level = levels.ORT_ENABLE_BASIC if level == 1 else levels.ORT_ENABLE_EXTENDED
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    weights = {tensor.name: tensor for tensor in skeleton.proto.graph.initializer if token_of(tensor)}
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = str(Path(folder, "model.onnx"))
        runtime.InferenceSession(
            skeleton.with_weights_as_inputs().SerializeToString(),
            options,
            providers=[CPU.name],
            disabled_optimizers=["ConstantSharing", *(_HARMFUL if level > 1 and not only_level else ())],
        )
        proto = onnx.load(options.optimized_model_filepath)
    inputs = [value for value in proto.graph.input if value.name not in weights]
    proto.graph.ClearField("input")
    proto.graph.input.extend(inputs)
    proto.graph.initializer.extend(weights.values())
    skeleton.proto = proto


def check_model_type(model_type: str) -> None:
    known = [name for name in _optimizer().MODEL_TYPES if name != "phi"]
    if model_type not in known:
        raise OliveExtError(f"'model_type' must be one of {', '.join(known)}.{nearest(model_type, known)}")


def run_ort_optimizer(model: ir.Model, settings: OptimizerOptions, provider: Provider) -> ir.Model:
    optimizer, model_type = _optimizer(), settings.model_type or ""
    check_model_type(model_type)
    level = settings.level
    if level is None:
        # The level is applied with the CPU's kernels, which would fill a float16 graph with casts.
        usual = optimizer.MODEL_TYPES[model_type][2]
        level = 0 if is_float16(model) else min(usual, 1) if provider.is_gpu else usual
    fold_weights(model)
    for name, value in model.graph.initializers.items():
        recipe = recipe_of(value)
        if recipe and recipe.nbytes <= _READ_IN and recipe.height == 1 and value.dtype and value.dtype.bitwidth >= 8:
            value.const_value = ir.Tensor(recipe.array(), name=name)
    skeleton, metadata = Skeleton.of(model), dict(model.metadata_props)
    options = make_fusion_options(model_type, settings.options)
    from fusion_base import Fusion  # the optimizer imports its own modules by these bare names

    try:
        if level:
            _apply_level(skeleton, level, settings.only_level)
        if not settings.only_level:
            with deferred_weights(skeleton, Fusion), quietly():
                arguments = model_type, settings.num_heads, settings.hidden_size, options
                skeleton.proto = optimizer.optimize_by_fusion(skeleton.proto, *arguments).model
    except OliveExtError, MemoryError, OSError:
        raise
    except Exception as error:
        raise OliveExtError(
            f"ONNX Runtime's optimizer failed on this graph as a '{model_type}' model ({type(error).__name__}: "
            f"{error}). Check 'model_type', 'num_heads' and 'hidden_size', or set 'opt_level' to 0."
        ) from error
    model = skeleton.to_model()
    model.metadata_props.update(metadata)
    model.graph.sort()
    gather_weights(model)
    standardize_norms(model)
    give_attention_a_bias(model)
    if not provider.relative_bias:
        expand_relative_bias(model)
    if settings.use_gqa:
        use_grouped_query(model, settings.num_key_value_heads)
    prune(model.graph)
    model.opset_imports.setdefault(MICROSOFT, 1)
    ir_passes.RemoveUnusedOpsetsPass()(model)
    return model
