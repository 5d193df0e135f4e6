"""Moves factors into the weights beside them, so that no Mul is left to run."""

import onnx_ir as ir

from olive_ext.graph.emit import Emitter, recipe_of, sole_maker
from olive_ext.graph.quantization.sites import Site, factor_of
from olive_ext.quant.blockwise import QuantizedWeight, Rescaled
from olive_ext.quant.prequantized import Repacked
from olive_ext.weights.recipe import InMemory
from olive_ext.weights.values import Multiplied, cast, uncast

_NORM, _GAINS = "SkipSimplifiedLayerNormalization", 2


def _norm_behind(x: ir.Value | None) -> ir.Node | None:
    """The fused norm whose result `x` is, perhaps cast from float32."""
    if x is None or (maker := x.producer()) is None or x.index() or x.is_graph_output():
        return None
    if maker.op_type == "Cast" and maker.inputs[0] is not None and len(maker.inputs[0].uses()) == 1:
        return _norm_behind(maker.inputs[0])
    return maker if maker.op_type == _NORM else None


def _readers_of_norm(site: Site, by_node: dict[ir.Node, Site]) -> list[Site]:
    """All that reads the fused norm which `site` reads; nothing unless those are all MatMuls."""
    x = site.node.inputs[0]
    if x is None or (norm := _norm_behind(x)) is None:
        return []
    plain = len(norm.inputs) == _GAINS + 1 and (gains := norm.inputs[_GAINS]) and gains.is_initializer()
    readers = [by_node.get(node) if index == 0 and node.op_type == "MatMul" else None for node, index in x.uses()]
    return [reader for reader in readers if reader] if plain and all(readers) else []


def _unscaled_maker(x: ir.Value | None) -> ir.Node | None:
    """Looks past any Mul by a number, such as those that keep float16 from overflowing."""
    maker = sole_maker(x)
    return _unscaled_maker(maker.inputs[0]) if maker and factor_of(maker) else maker


def _feeder(x: ir.Value | None, by_node: dict[ir.Node, Site]) -> Site | None:
    """The MatMul by whose result `x` has just been multiplied."""
    maker = _unscaled_maker(x)
    feeder = _unscaled_maker(maker.inputs[1]) if maker and maker.op_type == "Mul" else None
    return by_node.get(feeder) if feeder else None


def can_fold(site: Site, by_node: dict[ir.Node, Site]) -> bool:
    """Whether an input scale would cost no operator."""
    return bool(_readers_of_norm(site, by_node) or _feeder(site.operand, by_node))


def _fold_factors(quantized_weights: dict[Site, QuantizedWeight], site: Site) -> None:
    """Take over the Mul by a number before a MatMul, and the one after it."""
    result, quantized, factor = site.node.outputs[0], quantized_weights[site], 1.0
    before = sole_maker(site.node.inputs[0])
    after = result.consumers()[0] if len(result.uses()) == 1 and not result.is_graph_output() else None
    for node in (before, after):
        if node and (number := factor_of(node)) and 0 < number < 1 and not node.outputs[0].is_graph_output():
            assert node.inputs[0] is not None and node.graph is not None
            factor *= number
            node.outputs[0].replace_all_uses_with(node.inputs[0])
            node.graph.remove(node, safe=True)
    if factor != 1:
        quantized_weights[site] = Rescaled(
            quantized.source, quantized.spec, quantized, factor=factor, input_scale=quantized.input_scale
        )


def fold_scales(e: Emitter, quantized_weights: dict[Site, QuantizedWeight]) -> None:
    by_node = {site.node: site for site in quantized_weights if site.node.op_type == "MatMul"}

    def without_scale(site: Site) -> None:
        quantized_weights[site] = Rescaled(
            quantized_weights[site].source, quantized_weights[site].spec, quantized_weights[site]
        )

    for site in by_node.values():
        if not isinstance(quantized_weights[site], Repacked):  # whose scales must stay exact
            _fold_factors(quantized_weights, site)
    for site in by_node.values():
        scale, x = quantized_weights[site].input_scale, site.node.inputs[0]
        if scale is None:
            continue
        readers, norm = _readers_of_norm(site, by_node), _norm_behind(x)
        if norm and readers and all(quantized_weights[reader].input_scale == scale for reader in readers):
            gains = norm.inputs[_GAINS]
            assert gains is not None and gains.const_value is not None
            recipe = recipe_of(gains) or InMemory(gains.const_value.numpy(), gains.name)
            balanced = cast(Multiplied(uncast(recipe), scale), recipe.dtype)
            norm.replace_input_with(_GAINS, e.weight(f"{gains.name}_balanced", balanced))
            for reader in readers:
                without_scale(reader)
        elif feeder := _feeder(x, by_node):
            before = quantized_weights[feeder]
            if before.source.height == scale.size and not isinstance(before, Repacked):
                quantized_weights[feeder] = Rescaled(
                    before.source, before.spec, before, scale, input_scale=before.input_scale
                )
                without_scale(site)
