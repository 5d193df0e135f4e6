"""Candidates that can be compared: from one version of one source, for one provider, measured on one machine."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from olive_ext.errors import OliveExtError, some
from olive_ext.providers.table import PROVIDERS
from olive_ext.selection.candidates import Candidate, Run
from olive_ext.selection.figures import FIGURES, KL, SIZE, SPEED

ANY = "any"
_PROVIDERS: dict[str | None, str] = {None: "an unknown provider", **{name: one.kind for name, one in PROVIDERS.items()}}
_STOCK_SPEEDS = ("throughput", "latency")


@dataclass(frozen=True)
class Scope:
    """Each is a part of a name, or `any` to compare across that on purpose."""

    source: str | None = None
    machine: str | None = None
    provider: str | None = None


@dataclass
class Group:
    run: Run
    """The latest."""
    candidates: list[Candidate]
    """The latest measurement of each."""
    history: list[Candidate]
    notes: list[str] = field(default_factory=list)
    axes: dict[str, str] = field(default_factory=dict)
    """The figure that stands for quality, for speed and for size."""

    @property
    def title(self) -> str:
        def named(key: str) -> str:
            return " and ".join(dict.fromkeys(NAMES[key](one.run) for one in self.candidates))

        return f"{named('source')} for {named('provider')}, on {named('machine')}"

    @cached_property
    def varied(self) -> dict[str, Callable[[Run], str]]:
        """How to name the source, the machine and the provider, for those in which its candidates differ."""
        originals = {one.run.original for one in self.candidates}
        revised = len(originals) > len({source for source, _ in originals})
        names = NAMES | ({"source": lambda run: f"{run.source}@{run.version[:8]}"} if revised else {})
        return {key: name for key, name in names.items() if len({name(one.run) for one in self.candidates}) > 1}

    @property
    def ranks_quality(self) -> bool:
        """KL is the distance from a model's own original, so it ranks nothing across sources."""
        return "source" not in self.varied or self.axes["quality"] != KL

    def origin(self, candidate: Candidate) -> list[str]:
        return [name(candidate.run) for name in self.varied.values()]

    def name_of(self, candidate: Candidate) -> str:
        return ": ".join([*self.origin(candidate), candidate.label])


NAMES: dict[str, Callable[[Run], str]] = {
    "source": lambda run: run.source,
    "machine": lambda run: f"{run.machine_description} ({run.machine})",
    "provider": lambda run: _PROVIDERS.get(run.provider, str(run.provider)),
}


def _axes(candidates: Sequence[Candidate]) -> dict[str, str]:
    """Without our figures, the first-ranked metric of the kind stands in."""
    names = {name for candidate in candidates for name in candidate.figures}
    others = {name: entry for one in candidates for name, entry in one.metrics.items() if name in names}
    ranked = sorted(others, key=lambda name: (others[name].priority <= 0, others[name].priority))
    timed = [name for name in ranked if any(kind in name.lower() for kind in _STOCK_SPEEDS)]
    quality = next((name for name in ranked if name not in timed), KL)
    return {
        "quality": KL if KL in names else quality,
        "speed": SPEED if SPEED in names or not timed else timed[0],
        "size": SIZE,
    }


def _group(history: list[Candidate], scope: Scope) -> Group:
    latest, notes = history[-1].run, []
    same = history if scope.source == ANY else [one for one in history if one.run.version == latest.version]
    if len(same) < len(history):
        notes.append(f"{len(history) - len(same)} candidates from other versions of the source are left out.")
    current: dict[str, Candidate] = {}
    for one in same:  # a later run that only built the same model again does not hide its measurements
        key = (one.copies and one.copies[-1].content) or one.id
        if key not in current or one.failure or len(one.figures) > 1 or len(current[key].figures) <= 1:
            current[key] = one
    candidates = list(current.values())
    texts = {one.run.original: one.record["text"] for one in same if "text" in one.record}
    if others := [one for one in candidates if "text" in one.record and one.record["text"] != texts[one.run.original]]:
        notes.append(f"{len(others)} candidates were scored on another text, so their quality is left out.")
        for one in others:
            one.figures = {k: v for k, v in one.figures.items() if k not in FIGURES or FIGURES[k].group != "quality"}
    group = Group(latest, candidates, history, notes, _axes(candidates))
    if not group.ranks_quality:
        notes.append(
            "Each KL is from the model's own source, so it ranks nothing here; each source has its own frontier."
        )
    return group


def _within(candidates: list[Candidate], key: str, wanted: str) -> list[Candidate]:
    def name(one: Candidate) -> str:
        return f"{one.run.source}@{one.run.version}" if key == "source" and "@" in wanted else NAMES[key](one.run)

    exact = [one for one in candidates if name(one).lower() == wanted.lower()]
    if found := exact or [one for one in candidates if wanted.lower() in name(one).lower()]:
        return found
    raise OliveExtError(
        f"No footprint has the {key} '{wanted}'. There is {some(dict.fromkeys(map(name, candidates)))}."
    )


def groups_of(candidates: list[Candidate], scope: Scope) -> list[Group]:
    """The one with the latest run first."""
    for key, wanted in vars(scope).items():
        if wanted not in (None, ANY):
            candidates = _within(candidates, key, wanted)
    keys = [key for key in NAMES if getattr(scope, key) != ANY]
    histories: dict[tuple[str, ...], list[Candidate]] = {}
    for one in candidates:
        histories.setdefault(tuple(NAMES[key](one.run) for key in keys), []).append(one)
    return sorted((_group(history, scope) for history in histories.values()), key=lambda group: -group.run.time)


def only_group(groups: Iterable[Group], prefer: str, scope: Scope) -> Group:
    """A group in which nothing has the preferred figure is no rival to one in which something has."""
    everything = list(groups)
    rivals = [g for g in everything if any(g.axes[prefer] in one.figures for one in g.candidates)] or everything
    for key, name in NAMES.items():
        if len(names := list(dict.fromkeys(name(group.run) for group in rivals))) > 1 and getattr(scope, key) != ANY:
            raise OliveExtError(
                f"The footprints have more than one {key}: {some(names, 8)}. "
                f"Choose one with --{key} and a part of its name, or compare them on purpose with --{key} {ANY}."
            )
    return rivals[0]
