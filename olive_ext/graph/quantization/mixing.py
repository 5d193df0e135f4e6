"""Chooses each matrix's bits and block, so that a budget of bytes leaves the least KL divergence."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from olive_ext.graph.quantization.scheme import QuantizedWeights, Scheme
from olive_ext.graph.quantization.sites import Site, sharing_input
from olive_ext.quant.allocation import allocate
from olive_ext.quant.blockwise import BLOCK_SIZES, QuantSpec

Specs = dict[Site, QuantSpec]
_ERROR = {16: 0.72, 32: 1.0, 64: 1.29, 128: 1.6}
"""Of 4 bits in each block, measured on trained matrices."""
_EIGHT_BITS, _SYMMETRIC = 0.006, 1.22
_UNREFINED = {1 / 2: 0.12, 1 / 4: 0.22, 1 / 8: 0.33}
"""What is left of a head's error when that share of its rows is refined. It is more than English text leaves."""
_LAUNCH = 0.08
"""A kernel launch must take away this share of an average group's error."""
_UNFUSED = 3
"""What giving up a fused MLP counts as, in launches. It adds four, but small ones."""
_SLOW = 1.5
"""A block for which the provider has no fast kernel counts as this much worse."""


@dataclass(frozen=True)
class Mixer:
    scheme: Scheme
    usual: QuantizedWeights
    costs: Mapping[Site, float]
    """Empty if nothing was measured. Every matrix then counts alike, which favours the small ones."""

    def cost(self, site: Site) -> float:
        return self.costs.get(site, 0.0) if self.costs else 1.0

    def nbytes(self, specs: Specs) -> int:
        """A tied pair is one matrix."""
        return sum(
            specs[site].nbytes(matrix.height, zeros=not self.scheme.implies_zeros(site, specs[site]))
            for matrix, site in {self.usual[site].source: site for site in specs}.items()
        )

    def _blocks(self, sites: Sequence[Site]) -> list[int]:
        if sites[0].is_expert:
            usual = self.usual[sites[0]].spec.block
            return [size for size in self.scheme.expert_blocks(sites[0]) if size >= min(usual, 32)]
        whole = (size for size in BLOCK_SIZES if not any(site.matrix.width % size for site in sites))
        return sorted({self.scheme.block, *(size for size in whole if size >= self.scheme.shortest_block)})

    def _four(self, site: Site, block: int) -> QuantSpec:
        return self.scheme.spec(site, 4, min(block, self.scheme.longest_block(site) or block))

    def _eight(self, site: Site, sites: Sequence[Site]) -> QuantSpec:
        return self.scheme.spec(site, 8, min(self._blocks(sites)[-1], self.scheme.longest_block(site) or 128))

    def _of_table(self, sites: Sequence[Site]) -> Iterator[Specs]:
        """A head, an embedding or a tied pair. A vocabulary lists frequent tokens first, so those can be refined."""
        site = min(sites, key=lambda one: one.is_embedding)
        yield dict.fromkeys(sites, self._eight(site, sites))
        for block in (block for block in self._blocks(sites) if block >= min(self.scheme.block, 32)):
            for share in (0, *(() if site.is_embedding else _UNREFINED)):
                yield dict.fromkeys(sites, replace(self._four(site, block), refined=int(share * site.matrix.height)))

    def _of_group(self, sites: Sequence[Site]) -> Iterator[Specs]:
        """MatMuls of one input keep one block, so that they can be packed. The most sensitive get 8 bits first."""
        ranked = sorted(sites, key=lambda s: (self.usual[s].spec.bits != 8, -self.cost(s) / s.matrix.size))
        fixed = sum(self.usual[site].spec.bits == 8 for site in sites)
        if any(map(self.scheme.in_fused_mlp, sites)):  # whose one kernel takes only the first of these
            yield {site: self.usual[site].spec for site in sites}
            for count in range(fixed, len(sites) + 1):
                specs = {s: self._eight(s, sites) if s in ranked[:count] else self.usual[s].spec for s in sites}
                yield {site: replace(spec, unfused=True) for site, spec in specs.items()}
            return
        yield {site: self._eight(site, sites) for site in sites}
        stays_whole = sites[0].is_expert or (self.scheme.provider.fused_mlp and not fixed)
        for count in range(fixed, 1 if stays_whole else len(sites)):
            for block in self._blocks(sites):
                specs = {site: self._four(site, block) for site in sites}
                for site in ranked[:count]:
                    stacks = self.scheme.provider.free_split
                    specs[site] = self.scheme.spec(site, 8, specs[site].block) if stacks else self._eight(site, sites)
                yield specs

    def options(self, free: Collection[Site], tables: Collection[Site]) -> list[list[Specs]]:
        """The ways to quantize each group of sites."""
        by_matrix: dict[object, list[Site]] = {}
        for site in (site for site in free if site in tables):
            by_matrix.setdefault(self.usual[site].source, []).append(site)
        groups = sharing_input([site for site in free if site not in tables], whole_experts=True)
        return [*map(list, map(self._of_table, by_matrix.values())), *map(list, map(self._of_group, groups))]

    def usual_or_eight(self, free: Collection[Site]) -> list[list[Specs]]:
        groups: dict[object, list[Site]] = {}
        for site in free:
            groups.setdefault(site.node, []).append(site)
        return [
            [{site: self.usual[site].spec for site in group}, {site: self._eight(site, group) for site in group}]
            for group in groups.values()
        ]

    def _error(self, site: Site, spec: QuantSpec) -> float:
        share = spec.refined / site.matrix.height
        left = _UNREFINED[min(_UNREFINED, key=lambda known: abs(known - share))] if spec.refined else 1
        coarser = _SYMMETRIC if self.scheme.is_symmetric(site, spec) else 1
        return _ERROR[spec.block] * coarser * (_EIGHT_BITS if spec.bits == 8 else left)

    def _harm(self, specs: Specs, launch: float) -> float:
        harm = sum(self.cost(site) * self._error(site, spec) for site, spec in specs.items())
        if not self.costs:
            return harm
        kinds = {(spec.bits == 8 and not spec.planes, spec.block) for spec in specs.values()}
        launches = len(kinds) - 1 + sum(spec.planes + bool(spec.refined) for spec in specs.values())
        launches += _UNFUSED * any(spec.unfused for spec in specs.values())
        if self.scheme.provider.fused_mlp and any(spec.bits == 4 and spec.block != 32 for spec in specs.values()):
            harm *= _SLOW
        return harm + launches * launch

    def choose(self, options: Sequence[Sequence[Specs]], budget: int) -> Specs:
        launch = _LAUNCH * sum(self.cost(site) for group in options for site in group[0]) / max(len(options), 1)
        sized = [[(self.nbytes(specs), self._harm(specs, launch)) for specs in group] for group in options]
        chosen = (group[index] for group, index in zip(options, allocate(sized, budget), strict=True))
        return {site: spec for specs in chosen for site, spec in specs.items()}
