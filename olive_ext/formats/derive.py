"""Derives a spec from graphs and configs. This is the one place that knows what tensors and settings are called."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import onnx

from olive_ext.formats.configs import end_ids_in, positive, rope_limit_of
from olive_ext.formats.memory import MemoryProfile
from olive_ext.formats.spec import (
    CAPTURABLE,
    EMBEDDING_SETTINGS,
    IN_PLACE,
    INPUTS_EMBEDS,
    LOGIT_OFFSETS,
    USE_CACHE_BRANCH,
    EmbeddingSpec,
    GraphSpec,
    ModelSpec,
    Role,
    StateSpec,
    TensorSpec,
)
from olive_ext.providers.releases import needs_of

_ROLES: dict[str, Role] = {
    "input_ids": "tokens",
    "attention_mask": "mask",
    "position_ids": "positions",
    INPUTS_EMBEDS: "embeddings",
    USE_CACHE_BRANCH: "cache_branch",
    "pooling_mask": "pooling_mask",
    "logits": "logits",
    "sentence_embedding": "sentence_embedding",
}
_PAST, _PRESENT = "past_key_values", "present"
_RECURRENT = (".conv_state", ".recurrent_state")
_BITS: dict[int, int] = {onnx.TensorProto.INT4: 4, onnx.TensorProto.UINT4: 4, onnx.TensorProto.FLOAT4E2M1: 4}


def role_of(name: str | None) -> Role:
    return _ROLES.get(name or "", "other")


def state_output(name: str | None) -> str | None:
    """For an input that is a state, the output that replaces it."""
    return _PRESENT + name.removeprefix(_PAST) if name and name.startswith(_PAST) else None


def is_recurrent(name: str | None) -> bool:
    """Of a state, whether it sums up all tokens so far instead of holding each."""
    return (name or "").endswith(_RECURRENT)


def _metadata(model: onnx.ModelProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in model.metadata_props}


def subgraphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """The graph and every graph inside it."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            for inner in [attribute.g] if attribute.type == onnx.AttributeProto.GRAPH else attribute.graphs:
                yield from subgraphs(inner)


def _dtype(kind: int) -> Any:
    return onnx.helper.tensor_dtype_to_np_dtype(kind or onnx.TensorProto.FLOAT)


def _nbytes(kind: int, shape: Iterable[int]) -> int:
    return math.prod(shape) * _BITS.get(kind, 8 * _dtype(kind).itemsize) // 8


def _weight_bytes(graphs: Sequence[onnx.GraphProto]) -> int:
    """With the padding that a runtime adds to them as it loads the model."""
    tensors = {tensor.name: tensor for graph in graphs for tensor in graph.initializer}
    total = sum(_nbytes(tensor.data_type, tensor.dims) for tensor in tensors.values())
    for node in (node for graph in graphs for node in graph.node if node.op_type == "ConstantOfShape"):
        if node.attribute and (shape := tensors.get(node.input[0])) and not shape.external_data:
            total += _nbytes(node.attribute[0].t.data_type, map(int, onnx.numpy_helper.to_array(shape)))
    return total


class _Sizes:
    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.vocab = positive(settings, "vocab_size")
        self.hidden = positive(settings, "hidden_size", "n_embd", "d_model") or 1024
        self.heads = positive(settings, "num_attention_heads", "n_head") or max(self.hidden // 64, 1)
        self.kv_heads = positive(settings, "num_key_value_heads") or self.heads
        self.head_size = positive(settings, "head_size", "head_dim") or self.hidden // self.heads
        self.inner = positive(settings, "intermediate_size") or 4 * self.hidden


def _state(value: onnx.ValueInfoProto, output: str, sizes: _Sizes) -> StateSpec:
    tensor = value.type.tensor_type
    shape: Any = "batch", *(axis.dim_value for axis in tensor.shape.dim[1:])
    if rewindable := not is_recurrent(value.name):
        shape = "batch", shape[1] or sizes.kv_heads, "length", shape[3] or sizes.head_size
    dtype = _dtype(tensor.elem_type).name
    return StateSpec(input=value.name, output=output, dtype=dtype, shape=shape, rewindable=rewindable)


def state_bytes(states: Iterable[StateSpec]) -> int:
    """For one sequence of one token."""
    return sum(
        (2 if state.dtype == "float16" else 4) * math.prod(n for n in state.shape if isinstance(n, int))
        for state in states
    )


def _profile(model: onnx.ModelProto, states: Sequence[StateSpec], sizes: _Sizes) -> MemoryProfile:
    graphs = list(subgraphs(model.graph))
    nodes = [node for graph in graphs for node in graph.node]
    recurrent, states = ([state for state in states if state.rewindable is kind] for kind in (False, True))
    item = 2 if (either := states or recurrent) and either[0].dtype == "float16" else 4
    logits = next((value.type.tensor_type for value in model.graph.output if role_of(value.name) == "logits"), None)
    every_position = logits is not None and len(logits.shape.dim) > 2 and logits.shape.dim[1].dim_value != 1
    matrices = [{a.name: a.i for a in node.attribute} for node in nodes if node.op_type == "MatMulNBits"]
    head = sum(one["N"] * one["K"] for one in matrices if one["N"] == sizes.vocab)
    layers = sum(one["N"] * one["K"] for one in matrices) - head
    attentions = sum(node.op_type == "GroupQueryAttention" for node in nodes)
    activations = item * (3 * sizes.inner + 4 * sizes.hidden) + 4 * 4 * sizes.hidden
    all_logits = _nbytes(logits.elem_type, [sizes.vocab or 0]) if logits and every_position else 0
    return MemoryProfile(
        weights=_weight_bytes(graphs),
        cache=state_bytes(states),
        recurrent=state_bytes(recurrent),
        largest_matrix=item
        * max((m["N"] * m["K"] for m in matrices if every_position or m["N"] != sizes.vocab), default=0),
        largest_weight=max((_nbytes(t.data_type, t.dims) for graph in graphs for t in graph.initializer), default=0),
        activations=activations + all_logits,
        logits=all_logits,
        unfused=not any(node.op_type.endswith("Attention") for node in nodes),
        scores=item * sizes.heads,
        item=item,
        cache_tensors=len(states),
        expanded=item * (layers // max(len(states) // 2, 1) + head * every_position),
        in_place=IN_PLACE in _metadata(model),
        fused_head_size=int(states[0].shape[3]) if states and 2 * attentions >= len(states) else 0,
    )


def _graph_spec(file: str, model: onnx.ModelProto, sizes: _Sizes, handed: set[str]) -> GraphSpec:
    graph = model.graph
    constants, results = {tensor.name for tensor in graph.initializer}, {value.name for value in graph.output}
    states = [
        _state(value, output, sizes)
        for value in graph.input
        if (output := state_output(value.name)) in results
        and output
        and (len(value.type.tensor_type.shape.dim) == 4 or is_recurrent(value.name))
    ]
    hidden = constants | {name for state in states for name in (state.input, state.output)}

    def tensors(values: Iterable[onnx.ValueInfoProto]) -> tuple[TensorSpec, ...]:
        return tuple(
            TensorSpec(
                name=value.name,
                role="hidden" if value.name in handed else role_of(value.name),
                dtype=_dtype(value.type.tensor_type.elem_type).name,
            )
            for value in values
            if value.name not in hidden
        )

    memory = _profile(model, states, sizes)
    inputs, outputs = tensors(graph.input), tensors(graph.output)
    return GraphSpec(
        file=file,
        inputs=inputs,
        outputs=outputs,
        states=tuple(states),
        memory=memory,
        capturable=CAPTURABLE in _metadata(model),
        has_offsets=LOGIT_OFFSETS in constants,
        needs=needs_of(node for inner in subgraphs(graph) for node in inner.node),
    )


def derive_spec(
    models: Mapping[str, onnx.ModelProto],
    section: Mapping[str, Any],
    configs: Sequence[Mapping[str, Any]],
    built_for: str | None,
    *,
    staged: bool,
) -> ModelSpec:
    """`section` is GenAI's description of the model, if there is one. `configs` has transformers', the model's first.

    The spec's weight files are the graphs alone, since data files get their names when they have been written.
    """
    settings = {**configs[0], **section, **(section.get("decoder") or {})}
    sizes, stages = _Sizes(settings), list(models.values())
    handed = {value.name for model in stages[:-1] for value in model.graph.output} if staged else set()
    rope_limit, refills = rope_limit_of(configs[0])
    graphs = tuple(_graph_spec(file, model, sizes, handed) for file, model in models.items())
    unsaid = 2048 if any(graph.states for graph in graphs) else 512
    context = positive(settings, "context_length", "max_position_embeddings", "n_positions") or unsaid
    recorded = _metadata(stages[0]).get(EMBEDDING_SETTINGS)
    embedding = EmbeddingSpec.model_validate_json(recorded) if recorded else None
    return ModelSpec(
        built_for=built_for,
        graphs=graphs,
        staged=staged,
        weight_files=tuple(models),
        vocab=sizes.vocab,
        hidden=sizes.hidden,
        heads=sizes.heads,
        context=embedding.max_tokens if embedding else context,
        end_ids=end_ids_in([section, *reversed(configs)]),
        rope_limit=rope_limit,
        refills=refills,
        embedding=embedding,
    )
