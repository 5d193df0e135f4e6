"""StreamingOrtTransformersOptimization: fuses attention, rotary embeddings and norms, and converts to float16."""

from collections import Counter
from typing import Any, ClassVar, Literal, Self

import onnx
import onnx_ir as ir
from pydantic import Field, NonNegativeInt, model_validator

from olive_ext.checkpoints.checkpoint import Checkpoint
from olive_ext.errors import OliveExtError, nearest
from olive_ext.formats.derive import state_output
from olive_ext.formats.spec import IN_PLACE, INPUTS_EMBEDS
from olive_ext.graph import blocks
from olive_ext.graph.emit import Emitter
from olive_ext.graph.fuse import fuse
from olive_ext.graph.fusion_options import check_fusion_options
from olive_ext.graph.genai import recorded_decoder
from olive_ext.graph.overflow import scale_stream
from olive_ext.graph.placement import upload_lengths
from olive_ext.graph.precision import HalfPolicy, is_float16, to_float16, to_float32
from olive_ext.providers.directml import OPERATORS
from olive_ext.transforms.base import Context, LazyModel, Transform

# The switches of `optimization_options` that turn off the fusion of one of the builder's blocks.
_SWITCHES: dict[str, type] = {
    "enable_attention": blocks.Attention,
    "enable_rotary_embeddings": blocks.Rotary,
    "enable_layer_norm": blocks.Norm,
    "enable_skip_layer_norm": blocks.Norm,
    "enable_gelu": blocks.GeluTanh,
}
_FUSED_STANDARD = ("LayerNormalization", "Gelu")
_NORMS = ("LayerNormalization", "SimplifiedLayerNormalization")
_SIZES = {
    "num_heads": "num_attention_heads",
    "num_key_value_heads": "num_key_value_heads",
    "hidden_size": "hidden_size",
}


def _nodes(lazy_model: LazyModel) -> list[ir.Node]:
    return [node for graph in lazy_model.graphs.values() for node in graph.graph.all_nodes()]


def _fused_nodes(model: ir.Model) -> Counter[str]:
    return Counter(node.op_type for node in model.graph.all_nodes() if node.domain or node.op_type in _FUSED_STANDARD)


def _take_int32(model: ir.Model) -> None:
    e = Emitter(model.graph).before(model.graph[0])
    for value in model.graph.inputs:
        if value.dtype == ir.DataType.INT64 and not value.is_initializer():
            uses = list(value.uses())
            value.type, widened = ir.TensorType(ir.DataType.INT32), e.cast(value, ir.DataType.INT64)
            for node, index in uses:
                node.replace_input_with(index, widened)


class StreamingOrtTransformersOptimization(Transform):
    """Fuses a transformer's operators for the target provider, with its weights left on disk."""

    twin_of: ClassVar[str] = "OrtTransformersOptimization"

    model_type: str | None = Field(
        default=None, description="ONNX Runtime's name for the architecture. By default, inferred."
    )
    num_heads: NonNegativeInt = Field(
        default=0, description="The number of attention heads; 0 takes it from the config."
    )
    num_key_value_heads: NonNegativeInt = Field(
        default=0, description="The number of key and value heads, for `use_gqa`."
    )
    hidden_size: NonNegativeInt = Field(default=0, description="The model's width; 0 takes it from the config.")
    optimization_options: dict[str, Any] | None = Field(default=None, description="ONNX Runtime's FusionOptions.")
    opt_level: Literal[0, 1, 2, 99] | None = Field(
        default=None, description="ONNX Runtime's own level, before the fusions."
    )
    use_gpu: bool | None = Field(default=None, description="Has no effect: the workflow's provider decides.")
    only_onnxruntime: bool = Field(default=False, description="Apply `opt_level` alone, without the fusions.")
    float16: bool = Field(default=False, description="Convert weights and activations to float16.")
    keep_io_types: bool | list[str] | None = Field(
        default=None,
        description="Whether, or which, inputs and outputs stay float32. By default, all but an in-place cache.",
    )
    force_fp32_ops: list[str] | None = Field(default=None, description="Operators that stay in float32.")
    force_fp32_nodes: list[str] | None = Field(default=None, description="Nodes that stay in float32.")
    force_fp16_inputs: dict[str, list[int]] | None = Field(
        default=None, description="Inputs made float16, by operator."
    )
    guard_overflow: bool = Field(default=True, description="Keep a built decoder's activations within float16's range.")
    use_gqa: bool | None = Field(
        default=None,
        description="Use GroupQueryAttention and an in-place cache. By default, for a single built decoder.",
    )
    input_int32: bool = Field(default=False, description="Take int32 instead of int64 inputs.")

    @model_validator(mode="after")
    def _every_option_counts(self) -> Self:
        if self.only_onnxruntime and (
            name := next((name for name in ("optimization_options", "use_gqa") if getattr(self, name)), None)
        ):
            raise ValueError(f"'{name}', which has no effect since 'only_onnxruntime' leaves out the fusions")
        if both := set(self.force_fp16_inputs or ()).intersection(self.force_fp32_ops or ()):
            raise ValueError(f"'{min(both)}' in both 'force_fp16_inputs' and 'force_fp32_ops'")
        return self

    def apply(self, model: Checkpoint | LazyModel, context: Context) -> LazyModel:
        lazy_model = self.needs_onnx(model)
        check_fusion_options(self.optimization_options or {})
        unfused, halves = _nodes(lazy_model), {name: is_float16(graph) for name, graph in lazy_model.graphs.items()}
        names, operators = {node.name or "" for node in unfused}, {node.op_type for node in unfused}
        converted = []
        for name, graph in lazy_model.graphs.items():
            before, half = _fused_nodes(graph), halves[name]
            if built := recorded_decoder(graph):
                self._check_built(graph, built["decoder"])
                if self.opt_level:
                    context.notes.append("A built decoder gets the rewrites of 'opt_level' when ONNX Runtime loads it.")
                if half:
                    to_float32(graph)
                self._fuse_built(graph, context, half or self.float16, alone=len(lazy_model.graphs) == 1)
                converted += [name] * (half or self.float16)
            else:
                lazy_model.graphs[name] = graph = self._fuse_foreign(graph, lazy_model.attributes, context)
                converted += [name] * (self.float16 and not half)
            fused = ", ".join(f"{count} {kind}" for kind, count in sorted((_fused_nodes(graph) - before).items()))
            context.notes.append(f"Fused{f' in {name}' if len(lazy_model.graphs) > 1 else ''}: {fused or 'nothing'}.")
        self._check_names(lazy_model, names, operators)
        if converted:
            self._check_not_fused(_nodes(lazy_model), operators)
        else:
            self._check_unconverted(is_half=any(halves.values()))
        for name, graph in lazy_model.graphs.items():
            if name in converted:
                if self.guard_overflow and context.provider.scales_stream:
                    scale_stream(graph.graph, narrow_norms=context.provider.narrow_norms)
                to_float16(graph, self._policy(graph, was_half=halves[name]))
            if context.provider.captures and recorded_decoder(graph):
                upload_lengths(graph)
            if self.input_int32:
                _take_int32(graph)
        return lazy_model

    def _check_built(self, model: ir.Model, decoder: dict[str, Any]) -> None:
        if self.model_type:
            from olive_ext.graph.ort_optimizer import check_model_type

            check_model_type(self.model_type)
        for option, key in _SIZES.items():
            if (given := getattr(self, option)) not in (0, decoder[key]):
                raise OliveExtError(f"'{option}' is {given}, but this model's is {decoder[key]}. Remove it.")
        if self.use_gqa is False and IN_PLACE in model.metadata_props:
            raise OliveExtError("'use_gqa' cannot be false: an earlier pass has put this model's cache in place.")

    def _check_names(self, lazy_model: LazyModel, old_names: set[str], old_operators: set[str]) -> None:
        """An operator that the model lacks may be named, as long as there is one by that name."""
        nodes = _nodes(lazy_model)
        ends = {
            v.name or "" for model in lazy_model.graphs.values() for v in (*model.graph.inputs, *model.graph.outputs)
        }
        operators = old_operators | {node.op_type for node in nodes} | {name.rpartition(":")[2] for name in OPERATORS}
        if self.force_fp32_ops or self.force_fp16_inputs:
            operators |= {schema.name for schema in onnx.defs.get_all_schemas()}
        for option, known, kind in (
            ("keep_io_types", ends, "input or output"),
            ("force_fp32_ops", operators, "operator"),
            ("force_fp16_inputs", operators, "operator"),
            ("force_fp32_nodes", old_names | {node.name or "" for node in nodes}, "node"),
        ):
            for name in given if isinstance(given := getattr(self, option), list | dict) else ():
                if name not in known:
                    raise OliveExtError(f"'{option}' names '{name}', which is no {kind}.{nearest(name, known)}")
        for operator, indices in (self.force_fp16_inputs or {}).items():
            count = max((len(node.inputs) for node in nodes if node.op_type == operator), default=None)
            if count is not None and not all(0 <= index < count for index in indices):
                raise OliveExtError(f"'force_fp16_inputs' has {indices} for {operator}, which has {count} inputs.")

    def _check_not_fused(self, nodes: list[ir.Node], old_operators: set[str]) -> None:
        operators = {name for node in nodes for name in (node.op_type, node.op_type.removeprefix("Skip"))}
        for option, gone in (
            ("force_fp32_ops", old_operators.intersection(self.force_fp32_ops or ()) - operators),
            ("force_fp32_nodes", set(self.force_fp32_nodes or ()) - {node.name for node in nodes}),
        ):
            if gone:
                raise OliveExtError(
                    f"'{min(gone)}' in '{option}' has no effect, since it is fused into another operator. "
                    "Name that operator in 'force_fp32_ops', or turn its fusion off in 'optimization_options'."
                )

    def _check_unconverted(self, *, is_half: bool) -> None:
        for option in ("force_fp16_inputs", *(("force_fp32_ops", "force_fp32_nodes") if is_half else ())):
            if getattr(self, option):
                why = "the model is float16 already" if is_half else "'float16' is not set"
                raise OliveExtError(f"'{option}' has no effect, since {why}. Remove it.")

    def describe(self, *always: str) -> str:
        return ", ".join(filter(None, ("float16" * self.float16, super().describe("float16", "keep_io_types"))))

    def _keeps(self, name: str) -> bool:
        return name in self.keep_io_types if isinstance(self.keep_io_types, list) else bool(self.keep_io_types)

    def _policy(self, model: ir.Model, *, was_half: bool) -> HalfPolicy:
        pasts = [value.name for value in model.graph.inputs if state_output(value.name)]
        states = {*pasts, *map(state_output, pasts)}

        def keeps(name: str) -> bool:
            if name == INPUTS_EMBEDS and recorded_decoder(model):
                return True
            if self.keep_io_types is not None:
                return self._keeps(name)
            return not was_half and not (IN_PLACE in model.metadata_props and name in states)

        operators = self.force_fp32_ops or []
        return HalfPolicy(
            keeps,
            [*operators, *(f"Skip{norm}" for norm in _NORMS if norm in operators)],  # which is how a norm is written
            self.force_fp32_nodes or (),
            self.force_fp16_inputs or {},
            self.guard_overflow,
        )

    def _fuse_built(self, model: ir.Model, context: Context, half: bool, *, alone: bool) -> None:
        if self.only_onnxruntime:
            return
        switches = self.optimization_options or {}
        skip = {kind for switch, kind in _SWITCHES.items() if not switches.get(switch, True)}
        # A cache that is cast on its way in or out cannot be updated in place.
        cast_cache = half and (
            any(self._keeps(value.name or "") for value in model.graph.inputs if state_output(value.name))
            or "GroupQueryAttention" in (self.force_fp32_ops or ())
        )
        in_place = alone and not cast_cache and self.use_gqa is not False
        changed = fuse(model, context.provider, half=half, in_place=in_place, skip=skip)
        if self.use_gqa and IN_PLACE not in model.metadata_props:
            raise OliveExtError(
                "'use_gqa' needs one unmerged decoder with its attention intact, and a cache in the model's own float "
                "type. Leave 'use_gqa' out, or drop 'decoder_pair' and set 'keep_io_types' to false."
            )
        for kind, count in changed.items():
            context.notes.append(f"{count} {kind} blocks were changed by an earlier pass, and are left unfused.")

    def _fuse_foreign(self, model: ir.Model, attributes: dict[str, Any], context: Context) -> ir.Model:
        from olive_ext.graph.ort_optimizer import OptimizerOptions, run_ort_optimizer

        settings = OptimizerOptions(
            self.model_type,
            self.num_heads,
            self.num_key_value_heads,
            self.hidden_size,
            self.optimization_options or {},
            self.opt_level,
            self.only_onnxruntime,
            bool(self.use_gqa),
        )
        return run_ort_optimizer(model, settings.completed_from(attributes), context.provider)
