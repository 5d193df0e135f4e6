"""Refuses a pattern of node names that would change nothing."""

from collections.abc import Callable, Collection, Mapping, Sequence

import onnx_ir as ir

from olive_ext.errors import OliveExtError, nearest
from olive_ext.graph.quantization.scheme import Scheme
from olive_ext.graph.quantization.sites import Site, matches
from olive_ext.quant.blockwise import QuantizedWeight

# The shipped workflows take any model, so their patterns may find nothing to do.
SHIPPED_BLOCKS = {"*/down_proj/*": 128, "*/mlp/*": 64, "/lm_head/*": 128}
SHIPPED_EIGHT_BITS = ("*/self_attn/*",)


def require_node(option: str, pattern: str, nodes: Collection[ir.Node]) -> None:
    if not any(matches(node, [pattern]) for node in nodes):
        names = [node.name or "" for node in nodes]
        parts = {f"*/{part}/*" for name in names for part in name.split("/")[1:-1]}
        raise OliveExtError(f"'{option}' names '{pattern}', which is no node.{nearest(pattern, [*names, *parts])}")


def check_patterns(
    scheme: Scheme,
    included: Sequence[str],
    eight_bits: Sequence[str],
    nodes: Collection[ir.Node],
    chosen: Mapping[Site, QuantizedWeight],
) -> None:
    def require(option: str, pattern: str, wanted: Callable[[Site], bool], otherwise: str = "") -> None:
        require_node(option, pattern, nodes)
        sites = [site for site in chosen if matches(site.node, [pattern])]
        if not any(map(wanted, sites)):
            why = otherwise if sites else "none of its nodes has a weight that this pass quantizes"
            raise OliveExtError(f"'{pattern}' in '{option}' has no effect: {why}. Change or remove it.")

    for pattern in included:
        require("nodes_to_include", pattern, lambda _: True)
    for pattern in eight_bits:
        if pattern not in SHIPPED_EIGHT_BITS:
            why = "its weights came quantized, and keep their bits"
            require("eight_bit_nodes", pattern, lambda site: chosen[site].spec.bits == 8, why)

    earlier: list[str] = []
    for pattern, size in scheme.longer_blocks:

        def is_sized(site: Site, size: int = size) -> bool:
            block = chosen[site].spec.block
            return not matches(site.node, earlier) and (block == size or scheme.block < block < size)

        if SHIPPED_BLOCKS.get(pattern) != size:
            why = (
                f"blocks are only lengthened, and 'block_size' is {scheme.block}"
                if size < scheme.block
                else "its nodes match an earlier pattern, or have a width that no longer block divides, "
                "or are tied to the head, or came quantized"
            )
            require("block_size_by_node", pattern, is_sized, why)
        earlier.append(pattern)
