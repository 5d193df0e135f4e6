"""Moves a product's input scale into the weights before it, so that no Mul is left to run."""

import onnx_ir as ir

from olive_ext.graph.emit import Emitter, recipe_of, sole_maker
from olive_ext.graph.sites import Site
from olive_ext.quant.blockwise import Blockwise, Rescaled
from olive_ext.weights.arrays import FLOAT32
from olive_ext.weights.recipe import InMemory
from olive_ext.weights.values import Product

_NORM, _GAINS = "SkipSimplifiedLayerNormalization", 2


def readers_of_norm(site: Site, by_node: dict[ir.Node, Site]) -> list[Site]:
    """All that reads the fused norm which `site` reads; nothing unless those are all products."""
    x = site.node.inputs[0]
    norm = x.producer() if x is not None else None
    if x is None or norm is None or norm.op_type != _NORM or x.index() or x.is_graph_output():
        return []
    plain = len(norm.inputs) == _GAINS + 1 and (gains := norm.inputs[_GAINS]) and gains.is_initializer()
    readers = [by_node.get(node) if index == 0 and node.op_type == "MatMul" else None for node, index in x.uses()]
    return [reader for reader in readers if reader] if plain and all(readers) else []


def absorb_scales(e: Emitter, codings: dict[Site, Blockwise]) -> None:
    """Only in float32, where no range is at stake."""
    by_node = {site.node: site for site in codings if site.node.op_type == "MatMul"}

    def without_scale(site: Site) -> None:
        codings[site] = Rescaled(codings[site].source, codings[site].grid, codings[site])

    for site in by_node.values():
        scale, x = codings[site].input_scale, site.node.inputs[0]
        if scale is None or scale.dtype != FLOAT32 or x is None or (maker := x.producer()) is None:
            continue
        readers = readers_of_norm(site, by_node)
        if readers and all(codings[reader].input_scale == scale for reader in readers):
            gains = maker.inputs[_GAINS]
            assert gains is not None and gains.const_value is not None
            recipe = recipe_of(gains) or InMemory(gains.const_value.numpy(), gains.name)
            maker.replace_input_with(_GAINS, e.weight(f"{gains.name}_balanced", Product(recipe, scale)))
            for reader in readers:
                without_scale(reader)
        elif maker.op_type == "Mul" and sole_maker(x) and (feeder := sole_maker(maker.inputs[1])) in by_node:
            before = codings[by_node[feeder]]
            if before.source.height == scale.size:
                codings[by_node[feeder]] = Rescaled(
                    before.source, before.grid, before, scale, input_scale=before.input_scale
                )
                without_scale(site)
