"""Cuts a graph into parts that run in turn, handing on the values that later parts need.

A segment is the nodes that have the same number of weight MatMuls between them and the inputs. In a decoder a layer is
four segments: the attention's inputs, its output, the MLP's inputs and its output. Any run of segments is a valid part.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import onnx
import onnx_ir as ir

from olive_ext.common.privacy import import_onnxruntime
from olive_ext.errors import Unscorable
from olive_ext.formats.derive import role_of, state_output
from olive_ext.graph.emit import subgraphs_of
from olive_ext.graph.genai import recorded_decoder
from olive_ext.graph.last_token import is_pick
from olive_ext.graph.quantization.half_scales import readers
from olive_ext.graph.types import infer_types
from olive_ext.providers.table import CPU
from olive_ext.weights.recipe import Recipe
from olive_ext.weights.skeleton import Weight

_MATMULS = ("MatMul", "Gemm", "FusedMatMul", "MatMulNBits")
_MIXTURES = ("MoE", "QMoE")


def inputs_of(node: ir.Node) -> list[ir.Value]:
    """Including what its subgraphs take from outside."""
    inner = [value for graph in subgraphs_of(node) for n in graph.all_nodes() for value in n.inputs]
    return [value for value in (*node.inputs, *inner) if value is not None and value.graph is node.graph]


@dataclass
class Part:
    """Some nodes, ready to run once their weights are read."""

    model: ir.Model
    nodes: list[ir.Node]
    inputs: list[ir.Value]
    outputs: list[ir.Value]
    initializers: list[ir.Value]
    kept: dict[ir.Value, np.ndarray] = field(default_factory=dict)
    """The weights that many parts read, such as rotary tables."""

    def load(self, threads: int) -> PartSession:
        def declared(value: ir.Value) -> onnx.ValueInfoProto:
            if value.dtype is None:
                raise Unscorable(f"The model cannot be run in parts, since the type of '{value.name}' is unknown.")
            return onnx.helper.make_tensor_value_info(value.name or "", value.dtype.value, None)

        graph = onnx.GraphProto(name="part", node=list(map(_serialized, self.nodes)))
        graph.input.extend(map(declared, self.inputs))
        graph.output.extend(map(declared, self.outputs))
        fed = {}
        for value in self.initializers:
            tensor, name = value.const_value, value.name or ""
            assert tensor is not None
            # A float weight is an input, which saves two copies. A quantized one must be a constant to be prepacked,
            # and bfloat16 because ONNX Runtime takes no such array.
            packed = any(node.op_type.endswith(("NBits", "Quantized", "QMoE")) for node in readers(value))
            if isinstance(tensor, Weight) and not packed and tensor.dtype != ir.DataType.BFLOAT16:
                graph.input.append(onnx.helper.make_tensor_value_info(name, tensor.dtype.value, tensor.shape.numpy()))
                fed[name] = self.kept[value] if value in self.kept else tensor.numpy()
                if len(value.uses()) > 2:
                    self.kept[value] = fed[name]
            else:
                graph.initializer.add(
                    name=name, data_type=tensor.dtype.value, dims=tensor.shape.numpy(), raw_data=tensor.tobytes()
                )
        opsets = [onnx.helper.make_opsetid(*entry) for entry in self.model.opset_imports.items()]
        proto = onnx.helper.make_model(
            graph, opset_imports=opsets, ir_version=self.model.ir_version
        ).SerializeToString()
        del graph
        return PartSession(proto, fed, threads)


@contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not type(error).__module__.startswith("onnxruntime"):  # whose errors have no base class of their own
            raise
        raise Unscorable(f"The installed ONNX Runtime cannot run this model on the CPU: {error}") from None


class PartSession:
    def __init__(self, proto: bytes, weights: dict[str, np.ndarray], threads: int) -> None:
        runtime = import_onnxruntime()
        if runtime is None:
            raise Unscorable("Running a model needs ONNX Runtime. Install the extra cpu, directml or cuda.")
        options = runtime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level, options.enable_cpu_mem_arena = threads, 4, False
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        with _refusals():
            self._session, self._weights = runtime.InferenceSession(proto, options, providers=[CPU.name]), weights
        self.inputs = [value.name for value in self._session.get_inputs() if value.name not in weights]
        self.outputs = [value.name for value in self._session.get_outputs()]

    def run(self, values: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        feed = {name: values[name] for name in self.inputs} | self._weights
        with _refusals():
            return dict(zip(self.outputs, self._session.run(None, feed), strict=True))


class SegmentedGraph:
    """A decoder's nodes by segment, as far as its logits depend on them, or with `every_output` its states too."""

    def __init__(self, model: ir.Model, *, every_output: bool = False) -> None:
        roles = {role_of(value.name) for value in model.graph.inputs}
        logits = next((value for value in model.graph.outputs if role_of(value.name) == "logits"), None)
        has_cache = any(state_output(value.name) for value in model.graph.inputs)
        if logits is None or "tokens" not in roles or "cache_branch" in roles or not has_cache:
            if "cache_branch" in roles or (recorded_decoder(model) and not has_cache):
                remedy = "Build it without 'decoder_pair', or export it from Optimum as one graph."
            else:
                remedy = (
                    "Export a decoder with its cache. An encoder such as BERT predicts no next token: "
                    "build it with encoder_int8 or onnx_int8, and measure it with one of Olive's evaluators."
                )
            raise Unscorable(f"This needs one unmerged decoder, with input_ids, a cache and logits. {remedy}")
        infer_types(model)
        self.model, self.logits = model, logits
        self.segments: list[list[ir.Node]] = [[]]
        self._segment: dict[ir.Value, int] = dict.fromkeys((v for v in model.graph.inputs if not v.is_initializer()), 0)
        needed, nodes = {logits, *(model.graph.outputs if every_output else ())}, []
        for node in reversed(model.graph):
            if needed.intersection(node.outputs):
                needed.update(inputs_of(node))
                nodes.append(node)
        for node in reversed(nodes):
            known = [self._segment[value] for value in inputs_of(node) if value in self._segment]
            if known:  # the others compute constants, and go into every part that uses them
                weighted = node.op_type in _MATMULS and node.inputs[1] not in self._segment
                segment = max(known) + (weighted or node.op_type in _MIXTURES)
                self.segments += [[]] if segment == len(self.segments) else []
                self.segments[segment].append(node)
                self._segment |= dict.fromkeys(node.outputs, segment)
        self._last_read = {v: i for i, nodes in enumerate(self.segments) for node in nodes for v in inputs_of(node)}
        self._kept: dict[ir.Value, np.ndarray] = {}

    def part(self, nodes: Sequence[ir.Node], later: Collection[ir.Value]) -> Part:
        """`later` has the values that anything after these nodes reads."""
        made = {value for node in nodes for value in node.outputs}
        constants: dict[ir.Node, None] = {}
        inputs: dict[ir.Value, None] = {}
        initializers: dict[ir.Value, None] = {}

        def need(value: ir.Value) -> None:
            if value in self._segment:
                inputs.update({} if value in made else {value: None})
            elif (producer := value.producer()) is None:
                initializers[value] = None
            elif producer not in constants:
                for source in inputs_of(producer):
                    need(source)
                constants[producer] = None

        for value in (value for node in nodes for value in inputs_of(node)):
            need(value)
        outputs = [value for node in nodes for value in node.outputs if value in later]
        return Part(self.model, [*constants, *nodes], list(inputs), outputs, list(initializers), self._kept)

    def read_from(self, segment: int) -> set[ir.Value]:
        """The values that this segment and those after it read."""
        return {self.logits, *(value for value, last in self._last_read.items() if last >= segment)}

    def parts(self, weight_bytes: int) -> Iterable[tuple[Part, set[str]]]:
        """Runs of segments with about that many bytes of weights, each with the names still needed after it."""
        start = 0
        while start < len(self.segments):
            stop, size = start, 0
            while stop < len(self.segments):
                recipes = recipes_of(self.part(self.segments[stop], ()))
                size += sum(recipe.nbytes for recipe in recipes)
                if size > weight_bytes and stop > start:
                    break
                stop += 1
            later = self.read_from(stop)
            yield (
                self.part([n for nodes in self.segments[start:stop] for n in nodes], later),
                {v.name or "" for v in later},
            )
            start = stop

    def first_step(self, ids: np.ndarray) -> dict[str, np.ndarray]:
        """The graph's inputs for one sequence and an empty cache."""
        known = {"tokens": ids[None], "mask": np.ones_like(ids)[None], "positions": np.arange(ids.size)[None]}
        feed = {}
        for value in (value for value in self.model.graph.inputs if not value.is_initializer()):
            name, shape = value.name or "", value.shape
            assert value.dtype is not None
            if (role := role_of(name)) in known:
                feed[name] = known[role].astype(value.dtype.numpy())
            elif role == "embeddings" and shape is not None:
                feed[name] = np.zeros((1, 0, int(str(shape[2]))), value.dtype.numpy())
            elif state_output(name) and shape is not None and len(shape) > 2 and ir.Shape(shape[1:]).is_static():
                feed[name] = np.zeros((1, *ir.Shape(shape[1:]).numpy()), value.dtype.numpy())
            elif state_output(name) and shape is not None and len(shape) == 4 and isinstance(shape[1], int):
                feed[name] = np.zeros(
                    (1, shape[1], 0, shape[3] if isinstance(shape[3], int) else 0), value.dtype.numpy()
                )
            else:
                raise Unscorable(f"The model has the input '{name}', which cannot be made from a text.")
        return feed


def recipes_of(part: Part) -> list[Recipe]:
    return [value.const_value.recipe for value in part.initializers if isinstance(value.const_value, Weight)]


def _serialized(node: ir.Node) -> onnx.NodeProto:
    """Where the builder picks the last position, every position is handed on."""
    proto = ir.serde.serialize_node(node)
    if is_pick(node):
        return onnx.helper.make_node("Identity", proto.input[:1], proto.output)
    return proto
