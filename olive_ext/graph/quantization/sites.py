"""The places in a graph where a weight can be quantized."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase

import onnx_ir as ir
from onnx_ir import DataType

from olive_ext.graph.emit import EXACT, MICROSOFT, operator_of, recipe_of, subgraphs_of
from olive_ext.graph.types import FLOATS
from olive_ext.quant.blockwise import BLOCK_SIZES
from olive_ext.weights.layout import reshaped, transposed
from olive_ext.weights.recipe import Recipe
from olive_ext.weights.values import Finite, uncast

_MATMULS = ("MatMul", "Gemm", f"{MICROSOFT}::FusedMatMul")
_BATCHED = ("transA", "transBatchA", "transBatchB")


@dataclass(frozen=True)
class Site:
    """A node that multiplies by a weight, or looks rows up in one."""

    node: ir.Node
    name: str
    matrix: Recipe
    """With a row for each output feature or token."""
    dtype: DataType
    rank: int = 2
    """Of the weight as the node sees it: a MatMul's may have leading axes of length 1."""

    @property
    def is_embedding(self) -> bool:
        return self.node.op_type == "Gather"


def matches(node: ir.Node, patterns: Iterable[str]) -> bool:
    return any(node.name == pattern or fnmatchcase(node.name or "", pattern) for pattern in patterns)


def _site(node: ir.Node) -> Site | None:
    operator, attributes = operator_of(node), node.attributes
    if operator == "Gather" and attributes.get_int("axis", 0) == 0 and EXACT not in node.metadata_props:
        value, flip = node.inputs[0], False
    elif operator in _MATMULS and not (node.domain and any(a.value for n, a in attributes.items() if n in _BATCHED)):
        value, flip = node.inputs[1], not attributes.get_int("transB", 0)
    else:
        return None
    dtype, transposes = None, []
    while value is not None and operator_of(feeder := value.producer()) in ("Transpose", "Identity", "Cast") and feeder:
        if feeder.op_type == "Cast":
            dtype = dtype or DataType(feeder.attributes["to"].as_int())
        elif feeder.op_type == "Transpose":
            transposes.append(feeder.attributes.get_ints("perm"))
        value = feeder.inputs[0]
    recipe = recipe_of(value)
    if value is None or recipe is None or value.dtype is None:
        return None
    rank = len(recipe.shape)
    if rank < 2 or math.prod(recipe.shape[:-2]) != 1 or (rank > 2 and operator == "Gather"):
        return None
    for perm in transposes:
        rows, columns = (perm or range(rank)[::-1])[-2:]
        if min(rows, columns) < rank - 2:
            return None
        flip ^= rows > columns
    recipe = reshaped(recipe, recipe.shape[-2:]) if rank > 2 else recipe
    if not value.dtype.is_floating_point() or (dtype or value.dtype) not in FLOATS:
        return None
    matrix = uncast(transposed(recipe) if flip else recipe)
    matrix = matrix.source if isinstance(matrix, Finite) else matrix  # the quantizer checks for itself
    return Site(node, value.name or "", matrix, dtype or value.dtype, rank) if matrix.width >= BLOCK_SIZES[0] else None


def find_sites(model: ir.Model) -> list[Site]:
    return [site for node in model.graph.all_nodes() if (site := _site(node))]


def find_heads(model: ir.Model) -> set[ir.Node]:
    """The last MatMuls before the logits."""
    found: set[ir.Node] = set()
    pending = [(value, 0) for value in model.graph.outputs if "logits" in (value.name or "")]
    while pending:
        value, depth = pending.pop()
        node = value.producer()
        if node is not None and operator_of(node) in _MATMULS:
            found.add(node)
        elif node is not None and depth < 8:
            inner = [graph.outputs[value.index() or 0] for graph in subgraphs_of(node)]
            pending += [(source, depth + 1) for source in inner or node.inputs if source is not None]
    return found
