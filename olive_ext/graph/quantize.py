"""Rewrites the products and embeddings of any graph to use blockwise quantized weights."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from olive_ext.graph.absorbing import absorb_scales
from olive_ext.graph.emit import MICROSOFT, Emitter, prune, replace
from olive_ext.graph.packing import find_trios
from olive_ext.graph.shortcut import pick_early
from olive_ext.graph.sites import Site
from olive_ext.quant.blockwise import Blockwise
from olive_ext.quant.prequantized import ColumnOrder, Repacked


class _Quantizer:
    def __init__(self, model: ir.Model, accuracy_level: int) -> None:
        self.e, self.accuracy_level = Emitter(model.graph), accuracy_level

    def tensors(self, name: str, coding: Blockwise) -> list[Value]:
        suffixes = (f"_Q{coding.grid.bits}", "_scales", "_zero_points")
        return [self.e.weight(name + suffix, part) for suffix, part in zip(suffixes, coding.outputs, strict=True)]

    def product(self, site: Site, coding: Blockwise) -> Value:
        node, grid, e = site.node, coding.grid, self.e
        x, width = node.inputs[0], coding.source.width
        if node.attributes.get_int("transA", 0):
            x = e("Transpose", x, perm=[1, 0])
        if coding.input_scale:
            x = e("Mul", x, e.weight(f"{site.name}_input_scale", coding.input_scale))
        # DirectML needs whole blocks, and the other providers' fast kernels prefer them.
        inner = grid.blocks * grid.block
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
            accuracy_level=self.accuracy_level,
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


def keep_subgraphs_in_floats(model: ir.Model) -> None:
    """With int8 activations, ONNX Runtime 1.24 silently gives wrong products for scales from an outer graph."""
    for node in (node for graph in model.graph.subgraphs() for node in graph):
        if node.op_type == "MatMulNBits" and node.attributes.get_int("accuracy_level") == 4:
            node.attributes["accuracy_level"] = ir.AttrInt64("accuracy_level", 0)


def quantize(model: ir.Model, codings: Mapping[Site, Blockwise], accuracy_level: int, *, streamline: bool) -> None:
    quantizer, single = _Quantizer(model, accuracy_level), dict(codings)
    if streamline:
        absorb_scales(quantizer.e, single)
    for trio in find_trios(model, codings) if streamline else ():
        if stacked := trio.stacked(single):
            query = trio.sites[0]
            query.node.name = quantizer.e.fresh((query.node.name or "").replace("q_proj", "qkv_proj"))
            site = Site(query.node, query.name.replace("q_proj", "qkv_proj"), stacked.source, query.dtype)
            trio.feed(quantizer.e.before(query.node), quantizer.product(site, stacked))
            for part in trio.sites:
                del single[part]
    for site, coding in single.items():
        quantizer.e.before(site.node)
        rewrite = quantizer.embedding if site.is_embedding else quantizer.product
        replace(site.node.outputs[0], rewrite(site, coding))
    prune(model.graph)
    if streamline:
        pick_early(model)
