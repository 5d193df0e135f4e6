"""The preflight of a whole workflow: each pass's needs beside the machine's supply."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from olive_ext.checkpoints.repository import Repository
from olive_ext.hardware.disk import volume_of
from olive_ext.hardware.gpus import Gpu
from olive_ext.hardware.machine import Supply, memory_supplies
from olive_ext.preflight.download import Download
from olive_ext.preflight.needs import DoesNotFit
from olive_ext.preflight.plan import Plan
from olive_ext.preflight.running import Running

FORMAT = 1


@dataclass(frozen=True)
class PassNeed:
    name: str
    type: str
    memory: int
    disk: int
    basis: str
    """`planned` from the real graph, `measured` factors of a stock pass, or `assumed`."""


@dataclass
class Report:
    supply: Supply
    gpus: list[Gpu]
    passes: list[PassNeed] = field(default_factory=list)
    writes: list[tuple[Path, int]] = field(default_factory=list)
    download: Download | None = None
    problems: list[str] = field(default_factory=list)
    running: Running | None = None
    plan: Plan | None = None
    """Of the streaming passes that the workflow starts with."""
    repositories: list[Repository] = field(default_factory=list)

    @property
    def memory(self) -> int:
        return max(need.memory for need in self.passes)

    @property
    def disk(self) -> int:
        return sum(size for _, size in self.writes)

    @property
    def seconds(self) -> float:
        """What calibration is expected to take."""
        return self.plan.context.seconds if self.plan else 0

    @property
    def duration(self) -> str:
        """A sentence, if that is long enough to mention."""
        return f"Calibration takes about {round(self.seconds / 60)} min on this processor." * (self.seconds >= 60)

    def require_fit(self) -> None:
        if self.problems:
            raise DoesNotFit("\n".join(self.problems))

    def to_json(self) -> dict[str, Any]:
        running = self.running and asdict(self.running) | {
            "total": self.running.total,
            "fits": self.running.fits,
            "supply": self.running.supply and self.running.supply._asdict(),
        }
        return {
            "format": FORMAT,
            "fits": not self.problems,
            "problems": self.problems,
            "memory": self.memory,
            "disk": self.disk,
            "download": self.download.size if self.download else 0,
            "checkpoint": self.download and ("stream" if self.download.streamed else "keep"),
            "calibration_seconds": self.seconds,
            "passes": [asdict(need) for need in self.passes],
            "running": running,
            "machine": {
                "memory_limit": self.supply._asdict(),
                "memory": {supply.name: supply.bytes for supply in memory_supplies()},
                "free_disk": {str(path): volume_of(path).free for path, _ in self.writes},
                "gpus": [asdict(gpu) for gpu in self.gpus],
            },
        }
