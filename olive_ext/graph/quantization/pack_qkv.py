"""Finds the quantized MatMuls that can be one, because they read one input. Each saves a launch."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import onnx_ir as ir

from olive_ext.graph.emit import MICROSOFT, Emitter, operator_of, recipe_of
from olive_ext.graph.fuse import ROTARY
from olive_ext.graph.quantization.sites import Site
from olive_ext.providers.table import Provider
from olive_ext.quant.blockwise import Plane, QuantizedWeight, Stacked
from olive_ext.quant.prequantized import Repacked
from olive_ext.weights.layout import joined
from olive_ext.weights.recipe import Recipe
from olive_ext.weights.values import Affine, cast

_ATTENTION = f"{MICROSOFT}::GroupQueryAttention"


@dataclass(frozen=True)
class MatMulGroup:
    sites: tuple[Site, ...]
    quantized: Stacked
    results: tuple[ir.Value, ...]
    """Each MatMul's, after its bias if there are `biases`."""
    biases: tuple[Recipe, ...]
    attention: ir.Node | None
    """The node that takes the packed result as it is. Without one, the result is split."""
    in_planes: tuple[int, ...] = ()
    """Which of the sites have 8 bits. Their low planes follow all the other rows, and are added after the split."""

    def renamed(self, name: str) -> str:
        """A name of the first MatMul's, as the group's: `qkv_proj` for `q_proj`, or `gate_up_proj` for `gate_proj`."""
        kinds = [(site.node.name or "").rpartition("_proj/")[0].rpartition("/")[2] for site in self.sites]
        return name.replace(f"{kinds[0]}_proj", f"{('' if len(kinds[0]) == 1 else '_').join(kinds)}_proj")

    def feed(self, e: Emitter, matmul: ir.Value) -> None:
        if self.biases:
            matmul = e("Add", matmul, e.weight(f"{self.sites[0].name}_packed_bias", joined(self.biases, 1)))
        if self.attention:
            for index, value in enumerate((matmul, None, None)):
                self.attention.replace_input_with(index, value)
            return
        heights = [site.matrix.height for site in self.sites]
        turns = [node for node in map(_sole_reader, self.results[:2]) if node and operator_of(node) == ROTARY]
        together = len(turns) == 2 and turns[0].inputs[1:] == turns[1].inputs[1:]
        # The queries and the keys are rotated as one, too.
        adjacent = together and min(self.in_planes, default=2) >= 2
        widths = [heights[0] + heights[1], *heights[2:]] if adjacent else heights
        parts = _split(e, matmul, [*widths, *(heights[index] for index in self.in_planes)])
        for index, low in zip(self.in_planes, parts[len(widths) :], strict=True):
            parts[index - adjacent] = e("Add", parts[index - adjacent], low)
        if together and not adjacent:
            parts[:2] = [e("Concat", *parts[:2], axis=-1)]
        for old, new in zip(self.results[:1] + self.results[1 + together :], parts, strict=False):
            old.replace_all_uses_with(new)
        if not together:
            return
        settings = {name: attribute.value for name, attribute in turns[0].attributes.items()}
        settings["num_heads"] += turns[1].attributes["num_heads"].as_int()
        both = e.before(turns[0])(ROTARY, *turns[0].inputs, **settings)
        for turn, part in zip(turns, _split(e, both, heights[:2]), strict=True):
            turn.outputs[0].replace_all_uses_with(part)


def _split(e: Emitter, whole: ir.Value, widths: list[int]) -> list[ir.Value]:
    if len(widths) == 1:
        return [whole]
    return list(e.node("Split", whole, widths, outputs=(True,) * len(widths), axis=-1).outputs)


def _sole_reader(value: ir.Value) -> ir.Node | None:
    return value.consumers()[0] if len(value.uses()) == 1 and not value.is_graph_output() else None


def _group(sites: list[Site], quantized_weights: Mapping[Site, QuantizedWeight]) -> MatMulGroup:
    own = [quantized_weights[site] for site in sites]
    in_planes = tuple(index for index, part in enumerate(own) if part.spec.planes)
    spec = replace(own[0].spec, bits=4, planes=False) if in_planes else own[0].spec
    parts = [Plane(part.source, spec, part, low=False) if part.spec.planes else part for part in own]
    parts += [Plane(own[index].source, spec, own[index], low=True) for index in in_planes]
    source = joined([part.source for part in parts], 0)
    results, biases = [site.node.outputs[0] for site in sites], []
    adds = [node for node in map(_sole_reader, results) if node is not None and node.op_type == "Add"]
    found = [bias for add in adds if (bias := recipe_of(add.inputs[1])) and len(bias.shape) == 1]
    if len(found) == len(sites):
        results, biases = [add.outputs[0] for add in adds], found
        biases += [cast(Affine(found[index], 0.0), found[index].dtype) for index in in_planes]
    reader = _sole_reader(results[0])
    whole = reader is not None and operator_of(reader) == _ATTENTION and list(reader.inputs[:3]) == results
    stacked = Stacked(source, spec, tuple(parts), input_scale=own[0].input_scale)
    return MatMulGroup(tuple(sites), stacked, tuple(results), tuple(biases), reader if whole else None, in_planes)


def find_groups(quantized_weights: Mapping[Site, QuantizedWeight], provider: Provider) -> Iterator[MatMulGroup]:
    """Of a built decoder's projections, those that are quantized alike."""
    alike: dict[object, list[Site]] = {}
    for site, quantized in quantized_weights.items():
        shuffled = isinstance(quantized, Repacked) and quantized.source.shuffled
        spec = replace(quantized.spec, bits=4, planes=False) if quantized.spec.planes else quantized.spec
        if site.node.op_type == "MatMul" and not shuffled:
            alike.setdefault((site.operand, spec, quantized.input_scale), []).append(site)
    for sites in (s for s in alike.values() if len(s) > 1 or quantized_weights[s[0]].spec.planes):
        group = _group(sites, quantized_weights)
        if group.attention and provider.packed_qkv:
            yield group
        elif provider.free_split:
            yield replace(group, attention=None)
