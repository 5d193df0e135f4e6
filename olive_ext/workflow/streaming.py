"""A build that reads its checkpoint from the Hub as it goes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from olive_ext.checkpoints.schedule import leading
from olive_ext.checkpoints.spool import Spool
from olive_ext.common.console import say
from olive_ext.preflight.download import Download, schedule_of, writer_sweep
from olive_ext.preflight.plan import Plan
from olive_ext.weights.onnx_writer import Layout
from olive_ext.weights.resumption import Resumption


@dataclass(frozen=True)
class Stream:
    folder: Path
    spool: Spool

    def resumption(self, layout: Layout) -> Resumption:
        """Turns the download to what the writer has yet to do."""
        resumption = Resumption(self.folder, layout.places, self.spool.release)
        self.spool.follow_writer(writer_sweep(layout, resumption.skipped))
        return resumption


@contextmanager
def streaming(plan: Plan, download: Download, folder: Path) -> Iterator[Stream]:
    """`folder` outlasts a failure, and the next run goes on from what is in it."""
    if any(folder.iterdir()):
        say("Resuming an unfinished build.")
    schedule, held = schedule_of(plan), 0 if Resumption.has_begun(folder) else download.held
    with Spool(folder / "blocks", download.streamed) as spool:
        spool.follow(schedule.early, leading(schedule.twice, held))
        yield Stream(folder, spool)
