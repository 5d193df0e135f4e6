"""Finds the quantized MatMuls that can be one, because they read one input. Each saves a launch."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from olive_ext.graph.emit import MICROSOFT, Emitter, operator_of, recipe_of
from olive_ext.graph.fuse import ROTARY
from olive_ext.graph.quantization.sites import Site
from olive_ext.providers.table import Provider
from olive_ext.quant.blockwise import QuantizedWeight, Stacked
from olive_ext.quant.prequantized import Repacked
from olive_ext.weights.layout import joined
from olive_ext.weights.recipe import Recipe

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
        if len(turns) < 2 or turns[0].inputs[1:] != turns[1].inputs[1:]:
            return _split(e, matmul, heights, self.results)
        # The queries and the keys are rotated as one, too.
        _split(e, matmul, [heights[0] + heights[1], *heights[2:]], self.results[:1] + self.results[2:])
        settings = {name: attribute.value for name, attribute in turns[0].attributes.items()}
        settings["num_heads"] += turns[1].attributes["num_heads"].as_int()
        both = e.before(turns[0])(ROTARY, *turns[0].inputs, **settings)
        _split(e, both, heights[:2], [turn.outputs[0] for turn in turns])


def _split(e: Emitter, whole: ir.Value, widths: list[int], old: Sequence[ir.Value]) -> None:
    parts = e.node("Split", whole, widths, outputs=(True,) * len(old), axis=-1).outputs if len(old) > 1 else [whole]
    for value, part in zip(old, parts, strict=True):
        value.replace_all_uses_with(part)


def _sole_reader(value: ir.Value) -> ir.Node | None:
    return value.consumers()[0] if len(value.uses()) == 1 and not value.is_graph_output() else None


def _group(sites: list[Site], quantized_weights: Mapping[Site, QuantizedWeight]) -> MatMulGroup:
    parts = tuple(quantized_weights[site] for site in sites)
    source = joined([part.source for part in parts], 0)
    results, biases = [site.node.outputs[0] for site in sites], []
    adds = [node for node in map(_sole_reader, results) if node is not None and node.op_type == "Add"]
    found = [bias for add in adds if (bias := recipe_of(add.inputs[1])) and len(bias.shape) == 1]
    if len(found) == len(sites):
        results, biases = [add.outputs[0] for add in adds], found
    reader = _sole_reader(results[0])
    whole = reader is not None and operator_of(reader) == _ATTENTION and list(reader.inputs[:3]) == results
    stacked = Stacked(source, parts[0].spec, parts, input_scale=parts[0].input_scale)
    return MatMulGroup(tuple(sites), stacked, tuple(results), tuple(biases), reader if whole else None)


def find_groups(quantized_weights: Mapping[Site, QuantizedWeight], provider: Provider) -> Iterator[MatMulGroup]:
    """Of a built decoder's projections, those that are quantized alike."""
    alike: dict[object, list[Site]] = {}
    for site, quantized in quantized_weights.items():
        shuffled = isinstance(quantized, Repacked) and quantized.source.shuffled
        if site.node.op_type == "MatMul" and not shuffled:
            alike.setdefault((site.node.inputs[0], quantized.spec, quantized.input_scale), []).append(site)
    for group in (_group(sites, quantized_weights) for sites in alike.values() if len(sites) > 1):
        if group.attention and provider.packed_qkv:
            yield group
        elif provider.free_split:
            yield MatMulGroup(group.sites, group.quantized, group.results, group.biases, None)
