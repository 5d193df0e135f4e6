"""Adding nodes and constants to a graph, and clearing away what is no longer used."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx_ir as ir

from olive_ext.weights.recipe import Recipe
from olive_ext.weights.skeleton import Weight

MICROSOFT = "com.microsoft"
Operand = ir.Value | np.ndarray | float | Sequence[int] | None

# Keys of node metadata, by which the builder tells later passes what it knows.
WIDE = "olive_ext.wide"
"""The node stays in float32 in a float16 model."""
EXACT = "olive_ext.exact"
"""The node's table or matrix is never quantized."""
HEADROOM = "olive_ext.headroom"
"""The factor by which this MatMul may exceed float16's range."""


class Emitter:
    """Call it with an operator and its inputs. Python ints become int64 constants, and floats float32 ones."""

    def __init__(self, root: ir.Graph) -> None:
        self.root = self.graph = root
        self.scope = ""
        self._before: ir.Node | None = None
        self._marks: dict[str, str] = {}
        self._constants: dict[Hashable, ir.Value] = {}
        self._shared: dict[Hashable, Any] = {}
        self._counts: dict[str, int] = {}
        self._taken = {name for graph in (root, *root.subgraphs()) for name in graph.initializers}
        self._taken.update(value.name or "" for value in root.inputs)
        for node in root.all_nodes():
            self._taken.update((node.name or "", *(value.name or "" for value in node.outputs)))

    def before(self, node: ir.Node) -> Emitter:
        """Emit in front of `node` from now on, in its scope and precision."""
        assert node.graph is not None
        self.graph, self._before, self.scope = node.graph, node, (node.name or "").rpartition("/")[0]
        self._marks = {WIDE: "1"} if WIDE in node.metadata_props else {}
        return self

    def at_end(self, graph: ir.Graph) -> Emitter:
        self.graph, self._before, self._marks = graph, None, {}
        return self

    @contextmanager
    def inside(self, body: ir.Graph) -> Iterator[None]:
        outer, self.graph, self._before = (self.graph, self._before), body, None
        yield
        self.graph, self._before = outer

    @contextmanager
    def marked(self, key: str, value: object = 1) -> Iterator[None]:
        outer, self._marks = self._marks, self._marks | {key: str(value)}
        yield
        self._marks = outer

    def fresh(self, name: str) -> str:
        candidate = name
        while candidate in self._taken:
            self._counts[name] = self._counts.get(name, 0) + 1
            candidate = f"{name}_{self._counts[name]}"
        self._taken.add(candidate)
        return candidate

    def initializer(self, name: str, content: Recipe | np.ndarray) -> ir.Value:
        name = self.fresh(name)
        tensor = Weight(content, name) if isinstance(content, Recipe) else ir.Tensor(content, name=name)
        value = ir.Value(name=name, const_value=tensor, shape=tensor.shape, type=ir.TensorType(tensor.dtype))
        self.root.register_initializer(value)
        return value

    def weight(self, name: str, recipe: Recipe) -> ir.Value:
        """The one initializer that holds `recipe`."""
        if recipe not in self._constants:
            self._constants[recipe] = self.initializer(name, recipe)
        return self._constants[recipe]

    def _operand(self, operand: Operand) -> ir.Value | None:
        if operand is None or isinstance(operand, ir.Value):
            return operand
        if not isinstance(operand, np.ndarray):
            operand = np.array(operand, np.float32 if isinstance(operand, float) else np.int64)
        return self.constant(operand)

    def constant(self, array: np.ndarray) -> ir.Value:
        key = array.dtype, array.shape, array.tobytes()
        if key not in self._constants:
            self._constants[key] = self.initializer(f"/constant/{array.dtype}", array)
        return self._constants[key]

    def shared[T](self, key: Hashable, make: Callable[[], T]) -> T:
        """What `make` emits, emitted once in each graph for all layers."""
        if (self.graph, key) not in self._shared:
            outer, self.scope, self._marks = (self.scope, self._marks), "/model/shared", {}
            self._shared[self.graph, key] = make()
            self.scope, self._marks = outer
        return self._shared[self.graph, key]

    def node(self, operator: str, *inputs: Operand, outputs: Sequence[bool] = (True,), **attributes: Any) -> ir.Node:
        """`outputs` says which of the operator's outputs are wanted. Attributes that are None are left out."""
        domain, _, op_type = operator.rpartition("::")
        name = self.fresh(f"{self.scope}/{op_type}")
        operands = list(map(self._operand, inputs))
        while operands and operands[-1] is None:
            operands.pop()
        node = ir.Node(
            domain,
            op_type,
            operands,
            ir.convenience.convert_attributes(attributes) if attributes else (),
            num_outputs=len(outputs),
            name=name,
            metadata_props=dict(self._marks),
        )
        for index, (value, wanted) in enumerate(zip(node.outputs, outputs, strict=True)):
            value.name = self.fresh(f"{name}/output_{index}") if wanted else ""
        if self._before is None:
            self.graph.append(node)
        else:
            self.graph.insert_before(self._before, node)
        if domain:
            self.root.opset_imports.setdefault(domain, 1)
        return node

    def __call__(self, operator: str, *inputs: Operand, **attributes: Any) -> ir.Value:
        return self.node(operator, *inputs, **attributes).outputs[0]

    def cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        result = self("Cast", value, to=dtype.value)
        result.dtype = dtype
        return result


def replace(old: ir.Value, new: ir.Value) -> None:
    """`new` takes the place and the name of `old`."""
    old.name, new.name = new.name, old.name
    new.type, new.shape = old.type, old.shape
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def operator_of(node: ir.Node | None) -> str:
    return "" if node is None else f"{node.domain}::{node.op_type}" if node.domain else node.op_type


def sole_maker(value: ir.Value | None) -> ir.Node | None:
    """The node that makes a value which is used just once."""
    return value.producer() if value is not None and len(value.uses()) == 1 and not value.is_graph_output() else None


def recipe_of(value: ir.Value | None) -> Recipe | None:
    tensor = value.const_value if value is not None else None
    return tensor.recipe if isinstance(tensor, Weight) else None


def subgraphs_of(node: ir.Node) -> list[ir.Graph]:
    return [attribute.as_graph() for attribute in node.attributes.values() if attribute.type == ir.AttributeType.GRAPH]


def prune(graph: ir.Graph) -> None:
    """Drop the nodes and initializers that no output depends on."""

    def drop(node: ir.Node) -> None:
        for inner in (inner for subgraph in subgraphs_of(node) for inner in subgraph.all_nodes()):
            for index in range(len(inner.inputs)):
                inner.replace_input_with(index, None)
        graph.remove(node, safe=True)

    def used(value: ir.Value) -> bool:
        return bool(value.uses()) or value.is_graph_output()

    for node in reversed(list(graph)):
        if not any(map(used, node.outputs)):
            drop(node)
        else:
            for subgraph in subgraphs_of(node):
                prune(subgraph)
    for name, value in list(graph.initializers.items()):
        if not used(value) and not value.is_graph_input():
            del graph.initializers[name]
