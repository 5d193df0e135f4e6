"""Chooses between keeping a checkpoint in the Hub's cache and streaming it, and counts what either takes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from olive_ext.checkpoints.remote import RemoteFile
from olive_ext.checkpoints.repository import Repository, files_used
from olive_ext.checkpoints.schedule import Schedule, Sweep, leading, size_of, step_for
from olive_ext.common.units import format_size
from olive_ext.errors import OliveExtError
from olive_ext.formats.output_folder import OutputFolder
from olive_ext.hardware.disk import volume_of
from olive_ext.preflight.plan import Plan, Sampler
from olive_ext.weights.onnx_writer import Layout
from olive_ext.weights.writer import matrix_of, tasks_of

Wish = Literal["auto", "keep", "stream"]
_WORTH_KEEPING = 0.5
"""A checkpoint is kept if it takes at most this share of the free disk that the run leaves."""
_BORROWED = 0.8
"""The share of the free disk that streaming may fill for a while, to download less."""


@dataclass(frozen=True)
class Download:
    size: int
    """The most bytes that are downloaded."""
    kept: int
    """Those that stay in the Hub's cache."""
    verdict: str
    streamed: tuple[RemoteFile, ...] = ()
    held: int = 0
    """Streamed bytes that wait on the disk for their second reading."""
    spool: int = 0
    """The disk that streaming needs for a while, beside the result."""


def writer_sweep(layout: Layout, skipped: int = 0) -> Sweep:
    steps = [step_for([matrix_of(task)]) for task in tasks_of(layout.places)[skipped:]]
    return Sweep([*steps, step_for(recipe for recipe in layout.recipes if recipe not in layout.places)])


def schedule_of(plan: Plan) -> Schedule:
    comparer, writing = plan.context.comparer, writer_sweep(plan.layout)
    compared = [step_for(pair) for pair in comparer.pairs] if isinstance(comparer, Sampler) else []
    return Schedule(Sweep([*compared, *(writing.steps if plan.context.memory else ())]), writing)


def _streaming(plan: Plan, absent: list[RemoteFile], output: Path) -> Download | None:
    schedule = schedule_of(plan)
    files = tuple(dict.fromkeys(block.file for block in schedule.writing.blocks))
    if not files:
        return None
    window = max(schedule.early.window, schedule.writing.window)
    free = volume_of(output).free + OutputFolder(output).unfinished_bytes()
    held = size_of(leading(schedule.twice, max(int(_BORROWED * free) - window, plan.nbytes)))
    again, kept = size_of(schedule.twice) - held, sum(file.size for file in absent if file not in files)
    verdict = f"The checkpoint is streamed from the Hub, and not kept: {format_size(schedule.once)} of download"
    if again:
        verdict += f", and up to {format_size(again)} more, since it is read twice and the disk holds only a part"
        verdict += '. With "probe": false it is read once, for a less exact model' * bool(plan.context.memory)
    spool = min(max(held - plan.nbytes, 0) + window, schedule.once)
    verdict += ". `--checkpoint keep` keeps it."
    return Download(schedule.once + again + kept, kept, verdict, files, held, spool)


def plan_download(
    repositories: list[Repository], plan: Plan | None, output: Path, wish: Wish, writes: list[tuple[Path, int]]
) -> Download | None:
    """`plan` is None unless it is the whole run. `writes` is what the run puts on disks besides."""
    absent = [blob for blob in files_used(repositories) if isinstance(blob, RemoteFile) and not blob.path]
    if not absent:
        return None
    from olive_ext.checkpoints.hub import cache_folder

    size, volume = sum(blob.size for blob in absent), volume_of(cache_folder())
    kept = f"The checkpoint is kept in the Hub's cache, {cache_folder()}: {format_size(size)} of download"
    if plan is None or plan.context.disk:
        obstacle = "this workflow reads the weights many times"
    else:
        obstacle = "" if all(blob.serves_ranges for blob in absent) else "this Hub sends only whole files"
    if obstacle and wish == "stream":
        raise OliveExtError(f"The checkpoint cannot be streamed, since {obstacle}. Use `--checkpoint keep`.")
    if obstacle or plan is None:
        return Download(size, size, f"{kept}. It is not streamed, since {obstacle}.")
    left = volume.free - sum(need for path, need in writes if volume_of(path).device == volume.device)
    is_tight = size > _WORTH_KEEPING * left or OutputFolder(output).unfinished_bytes()
    if (wish == "stream" or (wish == "auto" and is_tight)) and (streaming := _streaming(plan, absent, output)):
        return streaming
    return Download(size, size, f"{kept}. `--checkpoint stream` builds without keeping it.")
