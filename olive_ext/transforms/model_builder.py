"""StreamingModelBuilder: conversion, optimization and quantization as one pass, with ModelBuilder's options."""

import re
from collections.abc import Sequence
from pathlib import PureWindowsPath
from typing import Annotated, Any, ClassVar, Literal

import onnx_ir as ir
from pydantic import BeforeValidator, Field, field_validator, model_validator

from olive_ext.checkpoints.checkpoint import Checkpoint
from olive_ext.errors import OliveExtError
from olive_ext.formats.derive import is_recurrent
from olive_ext.graph.emit import Emitter
from olive_ext.graph.genai import recorded_decoder
from olive_ext.graph.genai_search import GenaiSearch, record_search
from olive_ext.providers.table import WEBGPU
from olive_ext.transforms.base import SINGLE, Context, LazyModel, Transform, make_transform
from olive_ext.transforms.conversion import StreamingOnnxConversion
from olive_ext.transforms.optimization import StreamingOrtTransformersOptimization
from olive_ext.transforms.quantization import BlockSize, StreamingQuantization

EMBEDDING_NODES = "/model/embed_tokens/*"
BITS = {"int4": 4, "int8": 8}
_LAST_NORM = "/model/norm/"
Algorithm = Literal[
    "default", "rtn", "rtn_last", "k_quant", "k_quant_last", "k_quant_down", "k_quant_mixed", "k_quant_linear"
]
Names = Annotated[list[str], BeforeValidator(lambda given: given.split(",") if isinstance(given, str) else given)]
Operators = Annotated[list[str], BeforeValidator(lambda given: given.split("/") if isinstance(given, str) else given)]
_ONLY_OFF = {
    "metadata_only": "it always builds the model",
    "config_only": "it always builds the model",
    "use_qdq": "weights are written as MatMulNBits",
    "use_8bits_moe": "experts get the bits of 'precision'; 'eight_bit_nodes' in 'quantization' chooses others",
    "use_cuda_bf16": "activations are float16 or float32",
    "enable_cuda_graph": "its CUDA graphs compute some shapes on the host, which graph capture forbids",
    "exclude_embeds": "the graph always takes token ids; StreamingOnnxConversion's 'inputs_embeds' adds embeddings",
    "exclude_lm_head": "the graph always gives logits; 'include_hidden_states' adds the states",
}


def is_off(value: Any) -> bool:
    return str(value).lower() in ("false", "0", "none")


def our_node_names(name: str) -> list[str]:
    """GenAI's builder calls `self_attn` `attn`, and packs Q, K and V."""
    name = re.sub(r"/MatMul_Q\d$", "/MatMul", name.replace("/attn/", "/self_attn/"))
    return [name.replace("qkv_proj", f"{part}_proj") for part in "qkv"] if "qkv_proj" in name else [name]


class StreamingModelBuilder(Transform):
    """Builds a decoder for onnxruntime-genai from a checkpoint."""

    twin_of: ClassVar[str] = "ModelBuilder"
    cannot_honour: ClassVar[dict[str, str]] = {
        "num_hidden_layers": "it builds every layer",
        "adapter_path": "give the adapter with -a, or as the input model's 'adapter_path', and it is merged in",
        "hf_token": "the Hub's client reads HF_TOKEN, or what `hf auth login` stored",
    }

    precision: Literal["int4", "int8", "fp16", "fp32"] = Field(default="fp32", description="The weights' type.")
    int4_block_size: BlockSize | None = Field(default=None, description="Weights that share a scale; 32 if unset.")
    int4_is_symmetric: bool | None = Field(default=None, description="Fix every zero point; false if unset.")
    int4_accuracy_level: Annotated[int, Field(ge=0, le=4)] | None = Field(
        default=None, description="MatMulNBits' attribute."
    )
    int4_algo_config: Algorithm | None = Field(default=None, description="Which matrices get 8 bits.")
    int4_op_types_to_quantize: Operators | None = Field(default=None, description="MatMul, Gather, or both if unset.")
    int4_nodes_to_exclude: Names | None = Field(default=None, description="Nodes that keep their float weights.")
    quantization: dict[str, Any] | None = Field(default=None, description="Further options of StreamingQuantization.")
    shared_embeddings: bool | None = Field(default=None, description="False keeps the embedding in floats.")
    use_webgpu_fp32: bool = Field(
        default=False, description="On WebGPU, keep quantized models' activations in float32."
    )
    enable_webgpu_graph: bool | None = Field(
        default=None, description="Has no effect: a step is captured if it can be."
    )
    prune_lm_head: bool = Field(default=False, description="Give logits for each sequence's last token only.")
    include_hidden_states: bool = Field(default=False, description="Also give `hidden_states`, for every position.")
    filename: str = Field(default=f"{SINGLE}.onnx", description="The graph's file name.")
    search: GenaiSearch | None = Field(default=None, description="Defaults for genai_config.json's `search`.")
    hf_remote: bool | None = Field(default=None, description="Has no effect: a model's own code is never run.")

    @classmethod
    def spelled_out(cls, options: dict[str, Any]) -> dict[str, Any]:
        """`extra_options` take the place of the pass's own. Newer releases of GenAI leave out `int4_`."""
        extra = options.get("extra_options") or {}
        if not isinstance(extra, dict):
            raise OliveExtError(f"{cls.__name__}'s 'extra_options' must be an object, in braces.")
        found = {}
        for name, value in (options | extra).items():
            if name in _ONLY_OFF and not is_off(value):
                raise OliveExtError(f"{cls.__name__} cannot honour '{name}': {_ONLY_OFF[name]}. Remove it.")
            if name in (*_ONLY_OFF, "extra_options") or (name == "hf_token" and str(value).lower() == "true"):
                continue
            digits = isinstance(value, str) and value.isdecimal() and name.endswith("block_size")
            found[f"int4_{name}" if f"int4_{name}" in cls.model_fields else name] = int(value) if digits else value
        return found

    @field_validator("filename")
    @classmethod
    def _graph_name(cls, name: str) -> str:
        if PureWindowsPath(name).name != name or name.startswith(".") or not name.endswith(".onnx"):
            raise ValueError("must be a plain file name that ends in .onnx")
        return name

    @model_validator(mode="after")
    def _quantizes_if_told_how(self) -> StreamingModelBuilder:
        told = [name for name, value in self if name.startswith(("int4_", "quantization")) and value is not None]
        if told and self.precision not in BITS:
            raise ValueError(f"'{told[0]}' at the precision {self.precision}, where nothing is quantized")
        self._quantizer()
        return self

    def _quantizer(self, recurrent: Sequence[int] = ()) -> Transform | None:
        operators = ["MatMul", "Gather"] if self.int4_op_types_to_quantize is None else self.int4_op_types_to_quantize
        tables = "Gather" in operators and self.shared_embeddings is not False
        if self.precision not in BITS or not (tables or "MatMul" in operators):
            return None
        algorithm, bits = self.int4_algo_config, BITS[self.precision]
        excluded = [name for given in self.int4_nodes_to_exclude or () for name in our_node_names(given)]
        options: dict[str, Any] = {
            "bits": bits,
            "block_size": self.int4_block_size,
            "is_symmetric": self.int4_is_symmetric,
            "accuracy_level": self.int4_accuracy_level,
            "nodes_to_include": None if "MatMul" in operators else [EMBEDDING_NODES],
            "nodes_to_exclude": excluded + ([] if tables else [EMBEDDING_NODES]) or None,
            "threads": self.threads,
        }
        if bits == 4 and algorithm not in (None, "default"):
            options |= {"last_mlp_bits": 4, "head_bits": 4 if algorithm in ("rtn", "k_quant") else 8}
            options |= {"eight_bit_layers": algorithm if algorithm in ("k_quant_down", "k_quant_mixed") else None}
        if bits == 4 and algorithm == "k_quant_linear":
            options["eight_bit_nodes"] = [f"/model/layers.{index}/*" for index in recurrent]
        return make_transform(StreamingQuantization, options | (self.quantization or {}))

    def describe(self, *always: str) -> str:
        quantizer = self._quantizer()
        return quantizer.describe() if quantizer else self.precision

    def apply(self, model: Checkpoint | LazyModel, context: Context) -> LazyModel:
        if not isinstance(model, Checkpoint):
            raise OliveExtError("StreamingModelBuilder takes a checkpoint, but its input is already an ONNX model.")
        require_builder(model)
        lazy_model = StreamingOnnxConversion(all_logits=not self.prune_lm_head).apply(model, context)
        graph = lazy_model.graphs[SINGLE]
        if self.include_hidden_states:
            _give_hidden_states(graph)
        if self.search:
            record_search(graph, self.search, context.provider)
        wide = not context.provider.is_gpu or (self.use_webgpu_fp32 and context.provider is WEBGPU)
        half = self.precision == "fp16" or (self.precision in BITS and not wide)
        optimizer = StreamingOrtTransformersOptimization(float16=half, keep_io_types=False if half else None)
        optimizer.apply(lazy_model, context)
        recurrent = {int(name.split(".")[1]) for value in graph.graph.inputs if is_recurrent(name := value.name or "")}
        if quantizer := self._quantizer(sorted(recurrent)):
            quantizer.apply(lazy_model, context)
        lazy_model.graphs = {self.filename.removesuffix(".onnx"): lazy_model.graphs[SINGLE]}
        return lazy_model


def require_builder(checkpoint: Checkpoint) -> None:
    if not checkpoint.has_builder:
        raise OliveExtError(
            f"StreamingModelBuilder has no builder for {checkpoint.repository.name}, a "
            f"'{checkpoint.config['model_type']}' model. It builds the decoders in docs/checkpoints.md; "
            "StreamingOnnxConversion exports other text models, without a genai_config.json."
        )


def _give_hidden_states(model: ir.Model) -> None:
    graph, width = model.graph, (recorded_decoder(model) or {})["decoder"]["hidden_size"]
    norm = next(node for node in reversed(graph) if (node.name or "").startswith(_LAST_NORM))
    states = Emitter(graph).at_end(graph)("Identity", norm.outputs[0])
    states.name, states.type = "hidden_states", ir.TensorType(ir.DataType.FLOAT)
    states.shape = ir.Shape(["batch_size", "sequence_length", width])
    graph.outputs.append(states)
