"""Makes one product of an attention's three quantized projections, which saves two launches in each layer."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from olive_ext.graph.emit import MICROSOFT, Emitter, operator_of, recipe_of, sole_maker
from olive_ext.graph.sites import Site
from olive_ext.quant.blockwise import Blockwise, Stacked
from olive_ext.quant.prequantized import Repacked
from olive_ext.weights.layout import joined
from olive_ext.weights.recipe import Recipe


@dataclass(frozen=True)
class Trio:
    """The query, key and value projections, which read one input and feed nothing but `attention`."""

    attention: ir.Node
    sites: tuple[Site, ...]
    biases: tuple[Recipe, ...]

    def stacked(self, codings: Mapping[Site, Blockwise]) -> Stacked | None:
        """None unless the three are coded alike."""
        parts = tuple(codings[site] for site in self.sites)
        shuffled = any(isinstance(part, Repacked) and part.source.shuffled for part in parts)
        if shuffled or len({(part.grid, part.input_scale) for part in parts}) > 1:
            return None
        source = joined([part.source for part in parts], 0)
        return Stacked(source, parts[0].grid, parts, input_scale=parts[0].input_scale)

    def feed(self, e: Emitter, product: ir.Value) -> None:
        if self.biases:
            product = e("Add", product, e.weight(f"{self.sites[0].name}_packed_bias", joined(self.biases, 1)))
        for index, value in enumerate((product, None, None)):
            self.attention.replace_input_with(index, value)


def find_trios(model: ir.Model, sites: Iterable[Site]) -> Iterator[Trio]:
    by_node = {site.node: site for site in sites if site.node.op_type == "MatMul"}
    for attention in list(model.graph):
        if operator_of(attention) != f"{MICROSOFT}::GroupQueryAttention":
            continue
        found, biases = [], []
        for maker in map(sole_maker, attention.inputs[:3]):
            if maker is not None and maker.op_type == "Add" and (bias := recipe_of(maker.inputs[1])):
                biases.append(bias)
                maker = sole_maker(maker.inputs[0])
            found += [by_node[maker]] if maker in by_node else []
        flat = len(biases) in (0, 3) and all(len(bias.shape) == 1 for bias in biases)
        if len(found) == 3 and flat and len({site.node.inputs[0] for site in found}) == 1:
            yield Trio(attention, tuple(found), tuple(biases))
