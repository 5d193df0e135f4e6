"""The size that llama.cpp's Q4_K_M has for a model, which is the size that people expect of "4 bits"."""

import re
from collections.abc import Collection

from olive_ext.graph.quantization.sites import Site, matches

_VOCABULARY = 16
"""The least that a GGUF file spends on each token's text, type and merge."""


def gets_more_bits(layer: int, depth: int) -> bool:
    """llama.cpp favours the first and the last eighth of the layers, and every third between."""
    return not depth // 8 <= layer < 7 * depth // 8 or (layer - depth // 8) % 3 == 2


def q4_k_m_bytes(sites: Collection[Site], heads: Collection[Site], depth: int) -> int:
    """Of those sites' matrices and the vocabulary. It only sets a budget, and says nothing of where that goes."""

    def is_favoured(site: Site) -> bool:
        layer = re.search(r"/layers\.(\d+)/", site.node.name or "")
        kind = site.is_second if site.is_expert else matches(site.node, ["*/v_proj/*", "*/down_proj/*"])
        return site in heads or bool(layer and kind and gets_more_bits(int(layer[1]), depth))

    def bits(site: Site) -> float:
        """Q4_K or Q6_K; Q5_0 or Q8_0 where a row is not whole runs of 256."""
        return ((5.5, 8.5) if site.matrix.width % 256 else (4.5, 6.5625))[is_favoured(site)]

    sizes = {site.matrix: site.matrix.size * bits(site) / 8 for site in (*sites, *heads)}
    return int(sum(sizes.values())) + _VOCABULARY * sum(site.matrix.height for site in heads)
