"""Rewrites the products and embeddings of any graph to use blockwise quantized weights."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType, Value

from olive_ext.graph.emit import EXACT, MICROSOFT, Emitter, operator_of, prune, recipe_of, replace, subgraphs_of
from olive_ext.graph.genai import recorded_decoder
from olive_ext.graph.providers import Provider
from olive_ext.graph.types import FLOATS
from olive_ext.quant.blockwise import Blockwise, Grid, Rounded
from olive_ext.quant.prequantized import ColumnOrder, Repacked, group_coded
from olive_ext.weights.compare import Comparer
from olive_ext.weights.layout import transposed
from olive_ext.weights.recipe import Recipe
from olive_ext.weights.values import Finite, uncast

BLOCK_SIZES = (16, 32, 64, 128)
_PRODUCTS = ("MatMul", "Gemm", f"{MICROSOFT}::FusedMatMul")
_BATCHED = ("transA", "transBatchA", "transBatchB")


@dataclass(frozen=True)
class Site:
    """A node that multiplies by a weight, or looks rows up in one."""

    node: ir.Node
    name: str
    matrix: Recipe
    """With a row for each output feature or token."""
    dtype: DataType

    @property
    def is_embedding(self) -> bool:
        return self.node.op_type == "Gather"


@dataclass(frozen=True)
class Scheme:
    bits: int
    block: int
    head_bits: int
    embedding_bits: int
    symmetric: bool
    search: bool
    accuracy_level: int


def _site(node: ir.Node) -> Site | None:
    operator, attributes = operator_of(node), node.attributes
    if operator == "Gather" and attributes.get_int("axis", 0) == 0 and EXACT not in node.metadata_props:
        value, flip = node.inputs[0], False
    elif operator in _PRODUCTS and not (node.domain and any(a.value for n, a in attributes.items() if n in _BATCHED)):
        value, flip = node.inputs[1], not attributes.get_int("transB", 0)
    else:
        return None
    dtype = None
    while value is not None and operator_of(feeder := value.producer()) in ("Transpose", "Identity", "Cast") and feeder:
        if feeder.op_type == "Cast":
            dtype = dtype or DataType(feeder.attributes["to"].as_int())
        elif feeder.op_type == "Transpose":
            flip ^= tuple(feeder.attributes.get_ints("perm", (1, 0))) == (1, 0)
        value = feeder.inputs[0]
    recipe = recipe_of(value)
    if value is None or recipe is None or len(recipe.shape) != 2 or value.dtype is None:
        return None
    if not value.dtype.is_floating_point() or (dtype or value.dtype) not in FLOATS:
        return None
    matrix = uncast(transposed(recipe) if flip else recipe)
    matrix = matrix.source if isinstance(matrix, Finite) else matrix  # the quantizer checks for itself
    return Site(node, value.name or "", matrix, dtype or value.dtype) if matrix.width >= BLOCK_SIZES[0] else None


def find_sites(model: ir.Model) -> list[Site]:
    return [site for node in model.graph.all_nodes() if (site := _site(node))]


def _heads(model: ir.Model) -> set[ir.Node]:
    """The last products before the logits."""
    found: set[ir.Node] = set()
    pending = [(value, 0) for value in model.graph.outputs if "logits" in (value.name or "")]
    while pending:
        value, depth = pending.pop()
        node = value.producer()
        if node is not None and operator_of(node) in _PRODUCTS:
            found.add(node)
        elif node is not None and depth < 8:
            inner = [graph.outputs[value.index() or 0] for graph in subgraphs_of(node)]
            pending += [(source, depth + 1) for source in inner or node.inputs if source is not None]
    return found


class _Quantizer:
    def __init__(self, model: ir.Model, scheme: Scheme, provider: Provider) -> None:
        self.e, self.scheme, self.provider = Emitter(model.graph), scheme, provider

    def grid(self, width: int, bits: int, block: int, dtype: DataType) -> Grid:
        blocks = math.ceil(width / block)
        if self.provider.whole_blocks:
            blocks += blocks % (8 // bits)
        return Grid(bits, block, blocks, dtype.numpy())

    def coding(self, matrix: Recipe, bits: int, dtype: DataType) -> Blockwise:
        coded = group_coded(matrix)
        if coded:
            fits = [size for size in BLOCK_SIZES if coded.group == coded.width or not coded.group % size]
            if fits:
                block = min(fits[-1], max(BLOCK_SIZES[0], 1 << (coded.width - 1).bit_length()))
                return Repacked(coded, self.grid(coded.width, max(coded.bits, 4), block, dtype))
        scheme = self.scheme
        return Rounded(matrix, self.grid(matrix.width, bits, scheme.block, dtype), scheme.symmetric, scheme.search)

    def tensors(self, name: str, coding: Blockwise) -> list[Value]:
        suffixes = (f"_Q{coding.grid.bits}", "_scales", "_zero_points")
        return [self.e.weight(name + suffix, part) for suffix, part in zip(suffixes, coding.outputs, strict=True)]

    def product(self, site: Site, coding: Blockwise) -> Value:
        node, grid, e = site.node, coding.grid, self.e
        x, width = node.inputs[0], coding.source.width
        if node.attributes.get_int("transA", 0):
            x = e("Transpose", x, perm=[1, 0])
        inner = grid.blocks * grid.block if self.provider.whole_blocks else width
        if isinstance(coding, Repacked) and coding.source.shuffled:
            x = e("Gather", x, e.weight(f"{site.name}_order", ColumnOrder(coding.source, inner)), axis=-1)
        elif inner > width:  # the weights there are zero, so any feature serves as padding
            x = e("Gather", x, np.pad(np.arange(width, dtype=np.int32), (0, inner - width)), axis=-1)
        product = e.node(
            f"{MICROSOFT}::MatMulNBits",
            x,
            *self.tensors(site.name, coding),
            K=inner,
            N=coding.source.height,
            bits=grid.bits,
            block_size=grid.block,
            accuracy_level=self.scheme.accuracy_level,
        )
        product.metadata_props.update(node.metadata_props)
        product.name, node.name = node.name or product.name, None

        def times(value: Value | None, attribute: str) -> Value | None:
            factor = node.attributes.get_float(attribute, 1.0)
            return value if factor == 1 else e("Mul", value, np.array(factor, grid.scale_dtype))

        y = times(product.outputs[0], "alpha")
        bias = node.inputs[2] if len(node.inputs) > 2 else None
        assert y is not None
        return y if bias is None else e("Add", y, times(bias, "beta"))

    def embedding(self, site: Site, coding: Blockwise) -> Value:
        """Looks up rows of MatMulNBits' own tensors with operators that every provider has."""
        e, grid, indices = self.e, coding.grid, site.node.inputs[1]
        flat = e("Reshape", indices, [-1])
        codes, scales, zeros = (e("Gather", table, flat) for table in self.tensors(site.name, coding))

        def unpacked(packed: Value) -> Value:
            numbers = e.cast(e("Reshape", packed, [0, -1, 1]), site.dtype)
            if grid.bits == 8:
                return numbers
            high = e("Floor", e("Mul", numbers, np.array(1 / 16, grid.scale_dtype)))
            low = e("Sub", numbers, e("Mul", high, np.array(16, grid.scale_dtype)))
            return e("Reshape", e("Concat", low, high, axis=2), [0, -1, 1])

        def first(count: int, value: Value, available: int) -> Value:
            return value if count == available else e("Gather", value, np.arange(count, dtype=np.int32), axis=1)

        zeros = first(grid.blocks, unpacked(zeros), coding.outputs[2].width * 8 // grid.bits)
        steps = e("Sub", e("Reshape", unpacked(codes), [0, grid.blocks, grid.block]), zeros)
        padded = grid.blocks * grid.block
        rows = e("Reshape", e("Mul", steps, e("Reshape", scales, [0, grid.blocks, 1])), [0, padded])
        width = coding.source.width
        return e("Reshape", first(width, rows, padded), e("Concat", e("Shape", indices), [width], axis=0))


def quantize(
    model: ir.Model, scheme: Scheme, provider: Provider, comparer: Comparer, chosen: Callable[[Site], bool]
) -> list[Blockwise]:
    """Quantize the chosen sites. Returns the distinct codings."""
    sites, heads = list(filter(chosen, find_sites(model))), _heads(model)
    head_matrices = [site.matrix for site in sites if site.node in heads]
    largest = max((site.matrix.size for site in sites if site.is_embedding), default=0)
    quantizer = _Quantizer(model, scheme, provider)
    codings, built = [], recorded_decoder(model) is not None
    for site in sites:
        matrix, bits = site.matrix, scheme.head_bits if site.node in heads else scheme.bits
        if site.is_embedding:
            # Tables of positions and segments are small, and an error in them reaches every token.
            bits = scheme.embedding_bits if matrix.size == largest else 8
            for head in head_matrices:
                # The builder has given a tied pair one recipe; an exporter may have stored it twice.
                if head == matrix or (not built and head.shape == matrix.shape and comparer.same(head, matrix)):
                    matrix, bits = head, scheme.head_bits
        coding = quantizer.coding(matrix, bits, site.dtype)
        quantizer.e.before(site.node)
        rewrite = quantizer.embedding if site.is_embedding else quantizer.product
        replace(site.node.outputs[0], rewrite(site, coding))
        codings.append(coding)
    prune(model.graph)
    return list(dict.fromkeys(codings))
