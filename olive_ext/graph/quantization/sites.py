"""The places in a graph where a weight can be quantized."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase

import onnx_ir as ir
from onnx_ir import DataType

from olive_ext.graph.emit import EXACT, MICROSOFT, operator_of, recipe_of, subgraphs_of
from olive_ext.graph.experts import MOE
from olive_ext.graph.types import FLOATS
from olive_ext.quant.blockwise import BLOCK_SIZES
from olive_ext.weights.layout import reshaped, transposed
from olive_ext.weights.recipe import Recipe
from olive_ext.weights.values import Affine, Finite, uncast

_MATMULS = ("MatMul", "Gemm", f"{MICROSOFT}::FusedMatMul")
_FIRST, _SECOND = 2, 4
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
    slot: int = 0
    """For experts, the node's input that holds the stack. The matrix is theirs, one below the other."""
    experts: int = 1
    factor: float = 1.0
    """What the stack is multiplied by, which the scales take over."""

    def __hash__(self) -> int:
        return hash((self.node, self.slot))

    @property
    def is_embedding(self) -> bool:
        return self.node.op_type == "Gather"

    @property
    def is_expert(self) -> bool:
        return bool(self.slot)

    @property
    def is_second(self) -> bool:
        """Whether it is the experts' matrix after their activation."""
        return self.slot == _SECOND

    @property
    def is_linear(self) -> bool:
        """Whether the experts' activation is in proportion to its `up` rows, so that those can take a factor over."""
        settings = self.node.attributes
        return not (self.node.inputs[_FIRST + 1] or settings.get_float("activation_beta") or "swiglu_limit" in settings)

    @property
    def operand(self) -> ir.Value:
        """The node's features, or the rows to look up."""
        value = self.node.inputs[1 if self.is_embedding else 0]
        assert value is not None
        return value

    def rows_of(self, expert: int) -> range:
        each = self.matrix.height // self.experts
        return range(expert * each, (expert + 1) * each)


def sharing_input(sites: Iterable[Site], *, whole_experts: bool = False) -> list[list[Site]]:
    """With `whole_experts`, the two matrices of a mixture of experts count as one group."""
    groups: dict[object, list[Site]] = {}
    for site in sites:
        key = (site.node, whole_experts or site.slot) if site.is_expert else site.operand
        groups.setdefault(key, []).append(site)
    return list(groups.values())


def factor_of(node: ir.Node | None) -> float | None:
    """What a Mul by a single number multiplies by."""
    tensor = node.inputs[1].const_value if node and node.op_type == "Mul" and node.inputs[1] is not None else None
    return float(tensor.numpy()) if tensor is not None and not len(tensor.shape) else None


def added_to(site: Site) -> tuple[ir.Value, float] | None:
    """The residual stream that the site's result is added to, and its factor in that sum."""
    value, factor = site.node.outputs[0], 1.0
    while len(value.uses()) == 1:
        ((node, index),) = value.uses()
        other = node.inputs[1 - index] if index < 2 and len(node.inputs) > 1 else None
        adds = node.op_type == "Add" or node.op_type.startswith("Skip")
        if adds and other is not None and not other.is_initializer():
            return other, factor
        if node.op_type not in ("Add", "Cast") and not factor_of(node):
            break
        value, factor = node.outputs[0], factor * (factor_of(node) or 1)
    return None


def matches(node: ir.Node, patterns: Iterable[str]) -> bool:
    return any(node.name == pattern or fnmatchcase(node.name or "", pattern) for pattern in patterns)


def _site(node: ir.Node) -> Site | None:
    operator, attributes = operator_of(node), node.attributes
    if EXACT in node.metadata_props:
        return None
    if operator == "Gather" and attributes.get_int("axis", 0) == 0:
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
    matrix = _raw(transposed(recipe) if flip else recipe)
    return Site(node, value.name or "", matrix, dtype or value.dtype, rank) if matrix.width >= BLOCK_SIZES[0] else None


def _raw(recipe: Recipe) -> Recipe:
    matrix = uncast(recipe)
    return matrix.source if isinstance(matrix, Finite) else matrix  # the quantizer checks for itself


def _expert_sites(node: ir.Node) -> list[Site]:
    """QMoE takes only gate and up rows in turn, and whole blocks."""
    sites = []
    for slot in (_FIRST, _SECOND) if node.attributes.get_int("swiglu_fusion") == 1 else ():
        value = node.inputs[slot]
        stack, shortest = recipe_of(value), BLOCK_SIZES[0]
        if value is not None and value.dtype and stack and stack.width > shortest and not stack.width % shortest:
            raw, factor = _raw(stack), 1.0
            if slot == _SECOND and isinstance(raw, Affine) and not raw.shift:
                factor, raw = raw.scale, _raw(raw.source)
            matrix = reshaped(raw, (stack.height, stack.width))
            sites.append(Site(node, value.name or "", matrix, value.dtype, 2, slot, stack.shape[0], factor))
    return sites if len(sites) == 2 else []


def find_sites(model: ir.Model) -> list[Site]:
    found = (_expert_sites(node) if operator_of(node) == MOE else [_site(node)] for node in model.graph.all_nodes())
    return [site for sites in found for site in sites if site]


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
