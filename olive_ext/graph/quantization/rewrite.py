"""Rewrites the MatMuls and embeddings of any graph to use blockwise quantized weights."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from olive_ext.graph.emit import MICROSOFT, Emitter, prune, replace
from olive_ext.graph.genai import recorded_decoder
from olive_ext.graph.last_token import pick_early
from olive_ext.graph.quantization.experts import quantized_experts
from olive_ext.graph.quantization.fold_scales import fold_scales
from olive_ext.graph.quantization.half_scales import widened
from olive_ext.graph.quantization.pack_qkv import find_groups
from olive_ext.graph.quantization.scheme import Scheme
from olive_ext.graph.quantization.sites import Site, find_heads
from olive_ext.quant.blockwise import QuantizedWeight
from olive_ext.quant.prequantized import ColumnOrder, Repacked
from olive_ext.quant.refinement import refinement_of
from olive_ext.weights.recipe import InMemory


class _Quantizer:
    def __init__(self, model: ir.Model, scheme: Scheme) -> None:
        self.e, self.scheme = Emitter(model.graph), scheme
        self._scaled: dict[object, Value] = {}

    def tensors(self, site: Site, quantized: QuantizedWeight, blocks: int) -> list[list[Value]]:
        """Of each stored matrix, with rows of that many blocks. A runtime adds the padding as it loads the model."""
        e, spec = self.e, quantized.spec
        bits, found = 4 if spec.planes else spec.bits, []
        layouts = dataclasses.replace(spec, bits=bits, blocks=blocks).tensor_layouts(quantized.source.height)
        for plane, parts in zip(("_high", "_low") if spec.planes else ("",), quantized.stored, strict=True):
            names = (f"{site.name}{plane}_{suffix}" for suffix in (f"Q{bits}", "scales", "zero_points"))
            stored = [e.weight(*pair) for pair in zip(names, parts, strict=True)]
            whole = [self.padded(value, shape[1]) for value, (_, shape) in zip(stored, layouts, strict=True)]
            found.append(widened(e, whole, site.dtype))
        return found

    def padded(self, value: Value, length: int) -> Value:
        e, tensor = self.e, value.const_value
        assert tensor is not None
        rows, present, *rest = tensor.shape.numpy()

        def make() -> Value:
            zero = ir.Tensor(np.zeros(1, tensor.dtype.numpy()))
            return e("Concat", value, e("ConstantOfShape", [rows, length - present, *rest], value=zero), axis=1)

        return value if present == length else e.shared((value, length), make)

    def refinement(self, site: Site, quantized: QuantizedWeight) -> tuple[Site, QuantizedWeight, Value]:
        def make() -> tuple[QuantizedWeight, Value]:
            second, places = refinement_of(quantized)
            return second, self.e.weight(f"{site.name}_refined_rows", InMemory(places))

        return dataclasses.replace(site, name=f"{site.name}_refinement"), *self.e.shared(quantized, make)

    def added_at_ends(self, product: Value, extra: Value, quantized: QuantizedWeight) -> Value:
        e, (low, high) = self.e, quantized.spec.refined_rows(quantized.source.height)
        (first, middle, last), (to_first, to_last, _) = (
            e.node("Split", whole, widths, outputs=(True,) * 3, axis=-1).outputs
            for whole, widths in (
                (product, [len(low), high.start - low.stop, len(high)]),
                (extra, [len(low), len(high), 1]),
            )
        )
        return e("Concat", e("Add", first, to_first), middle, e("Add", last, to_last), axis=-1)

    def product(self, site: Site, quantized: QuantizedWeight, x: Value) -> Value:
        node, spec, e, width = site.node, quantized.spec, self.e, quantized.source.width
        blocks = self.scheme.padded_blocks(spec)
        inner = blocks * spec.block
        if isinstance(quantized, Repacked) and quantized.source.shuffled:
            x = e("Gather", x, e.weight(f"{site.name}_order", ColumnOrder(quantized.source, inner)), axis=-1)
        elif inner > width:  # the weights there are zero, so any feature serves as padding
            x = e("Gather", x, np.pad(np.arange(width, dtype=np.int32), (0, inner - width)), axis=-1)
        settings: dict[str, Any] = {"K": inner, "N": quantized.source.height, "bits": 4 if spec.planes else spec.bits}
        settings |= {"block_size": spec.block, "accuracy_level": self.scheme.accuracy_level}
        implied = self.scheme.implies_zeros(site, spec) and not isinstance(quantized, Repacked)
        matmuls = [
            e.node(f"{MICROSOFT}::MatMulNBits", x, *tensors[: 2 if implied else 3], **settings)
            for tensors in self.tensors(site, quantized, blocks)
        ]
        matmul = e.node("Add", *(plane.outputs[0] for plane in matmuls)) if spec.planes else matmuls[0]
        matmul.metadata_props.update(node.metadata_props)
        matmuls[0].name, node.name = node.name or matmuls[0].name, None
        return matmul.outputs[0]

    def matmul(self, site: Site, quantized: QuantizedWeight) -> Value:
        node, spec, e, x = site.node, quantized.spec, self.e, site.operand
        if node.attributes.get_int("transA", 0):
            x = e("Transpose", x, perm=[1, 0])
        if scale := quantized.input_scale:
            if (x, scale) not in self._scaled:
                self._scaled[x, scale] = e("Mul", x, e.weight(f"{site.name}_input_scale", scale))
            x = self._scaled[x, scale]
        product = self.product(site, quantized, x)
        if spec.refined:
            twin, second, places = self.refinement(site, quantized)
            extra = self.product(twin, second, x)
            if self.scheme.provider.is_gpu:
                product = e("Add", product, e("Gather", extra, places, axis=-1))
            else:  # where that Gather would copy number by number
                product = self.added_at_ends(product, extra, quantized)

        def times(value: Value | None, attribute: str) -> Value | None:
            factor = node.attributes.get_float(attribute, 1.0)
            return value if factor == 1 else e("Mul", value, np.array(factor, site.dtype.numpy()))

        y = times(product, "alpha")
        if site.rank > 2 and len(getattr(node.inputs[0], "shape", None) or ()) < site.rank:
            last_two = e("Slice", e("Shape", y), [-2], [np.iinfo(np.int32).max])
            y = e("Expand", y, e("Concat", [1] * (site.rank - 2), last_two, axis=0))
        bias = node.inputs[2] if len(node.inputs) > 2 else None
        assert y is not None
        return y if bias is None else e("Add", y, times(bias, "beta"))

    def embedding(self, site: Site, quantized: QuantizedWeight, *, tied: bool) -> Value:
        e, rows = self.e, self.lookup(site, quantized, site.operand, tied=tied)
        if quantized.spec.refined:
            twin, second, places = self.refinement(site, quantized)
            rows = e("Add", rows, self.lookup(twin, second, e("Gather", places, site.operand), tied=tied))
        scale = quantized.input_scale
        return e("Mul", rows, e.weight(f"{site.name}_input_scale", scale)) if scale else rows

    def lookup(self, site: Site, quantized: QuantizedWeight, indices: Value, *, tied: bool) -> Value:
        """Looks up rows of MatMulNBits' own tensors with operators that every provider has."""
        e, spec = self.e, quantized.spec
        blocks = self.scheme.padded_blocks(spec) if tied else spec.blocks
        # Graph capture allows no Shape, so there a decoder's tokens keep their two axes.
        kept = self.scheme.provider.gathers_blocks and len(getattr(site.operand, "shape", None) or ()) == 2
        flat, lead = (indices, [0, 0]) if kept else (e("Reshape", indices, [-1]), [0])
        bits, width = 4 if spec.planes else spec.bits, quantized.source.width

        def unpacked(packed: Value) -> Value:
            numbers = e.cast(e("Reshape", packed, [*lead, -1, 1]), site.dtype)
            if bits == 8:
                return numbers
            high = e("Floor", e("Mul", numbers, np.array(1 / 16, site.dtype.numpy())))
            low = e("Sub", numbers, e("Mul", high, np.array(16, site.dtype.numpy())))
            return e("Reshape", e("Concat", low, high, axis=len(lead) + 1), [*lead, -1, 1])

        def first(count: int, value: Value, available: int) -> Value:
            return value if count == available else e("Gather", value, np.arange(count, dtype=np.int32), axis=len(lead))

        def steps(codes: Value, _: Value, zeros: Value) -> Value:
            zeros = first(blocks, unpacked(e("Gather", zeros, flat)), blocks + blocks % (8 // bits))
            return e("Sub", e("Reshape", unpacked(e("Gather", codes, flat)), [*lead, blocks, spec.block]), zeros)

        *upper, last = self.tensors(site, quantized, blocks)
        implied = self.scheme.is_symmetric(site, spec) and not isinstance(quantized, Repacked)
        if kept and (bits == 8 or implied):  # with a block in each row, the codes are shared with the head as they are
            per_block = (e("Reshape", value, [0, -1, 1]) for value in last[1 : 2 if implied else 3])
            settings = {"bits": bits, "block_size": spec.block, "quantize_axis": 2}
            rows = e(f"{MICROSOFT}::GatherBlockQuantized", last[0], flat, *per_block, **settings)
            return first(width, e("Reshape", rows, [*lead, -1]), blocks * spec.block)
        total = steps(*last)
        for plane in upper:
            total = e("Add", total, e("Mul", steps(*plane), np.array(16, site.dtype.numpy())))
        scales = e("Reshape", e("Gather", last[1], flat), [*lead, blocks, 1])
        rows = first(width, e("Reshape", e("Mul", total, scales), [*lead, -1]), blocks * spec.block)
        return rows if kept else e("Reshape", rows, e("Concat", e("Shape", indices), [width], axis=0))


def quantize(model: ir.Model, quantized_weights: Mapping[Site, QuantizedWeight], scheme: Scheme) -> None:
    quantizer, provider, heads = _Quantizer(model, scheme), scheme.provider, find_heads(model)
    single = {site: quantized for site, quantized in quantized_weights.items() if not site.is_expert}
    e, built = quantizer.e, provider.streamlines and recorded_decoder(model) is not None
    tied = {quantized for site, quantized in quantized_weights.items() if site.is_embedding} & {
        quantized for site, quantized in quantized_weights.items() if not site.is_embedding
    }
    stacks = [pair for pair in quantized_weights.items() if pair[0].is_expert]
    for first_stack, second_stack in zip(stacks[::2], stacks[1::2], strict=True):
        node = first_stack[0].node
        replace(node.outputs[0], quantized_experts(e.before(node), first_stack, second_stack, scheme))
    if provider.streamlines:
        plain = {site: q for site, q in single.items() if q not in tied and not q.spec.refined}
        fold_scales(e, plain)
        single |= plain
    layers = {site: quantized for site, quantized in single.items() if site.node not in heads}
    for group in list(find_groups(layers, provider)) if built else ():
        first = group.sites[0]
        site = Site(first.node, group.renamed(first.name), group.quantized.source, first.dtype)
        first.node.name = e.fresh(group.renamed(first.node.name or ""))
        group.feed(e.before(first.node), quantizer.matmul(site, group.quantized))
        for part in group.sites:
            del single[part]
    for site, quantized in single.items():
        e.before(site.node)
        if site.is_embedding:
            replace(site.node.outputs[0], quantizer.embedding(site, quantized, tied=quantized in tied))
        else:
            replace(site.node.outputs[0], quantizer.matmul(site, quantized))
    prune(model.graph)
    if built:
        pick_early(model, splittable=provider.splittable)
