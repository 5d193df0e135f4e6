"""What became of each job, as JUnit XML and as Markdown."""

import re
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal
from xml.etree import ElementTree

from olive_ext.common.files import write_atomically
from olive_ext.errors import OliveExtError
from olive_ext.selection.figures import KL, MEMORY, SIZE, SPEED, shown, summary, title_of

Status = Literal["promoted", "unchanged", "regressed", "failed", "refused", "unfinished"]
_ELEMENTS = {
    "unchanged": "skipped",
    "regressed": "failure",
    "failed": "error",
    "refused": "error",
    "unfinished": "error",
}
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_COLUMNS = SIZE, MEMORY, KL, SPEED
_FILES = "junit.xml", "summary.md"


@dataclass
class Result:
    name: str
    status: Status = "unfinished"
    message: str = "The night ended before this job did."
    seconds: float = 0.0
    record: dict[str, Any] = field(default_factory=dict)
    last: dict[str, Any] | None = None
    """The record of the model that was accepted before."""
    log: str | None = None

    @property
    def is_bad(self) -> bool:
        return self.status not in ("promoted", "unchanged")

    @property
    def standing(self) -> str:
        """What is served, after a job that went wrong."""
        if not self.is_bad:
            return ""
        if not self.last:
            return "No model is accepted."
        state = "" if self.last.get("intact", True) else ", but damaged"
        accepted = f"{self.last['label']} from the run {self.last['run']} ({_figures(self.last)})"
        return f"Still accepted{state}: {accepted}."

    @property
    def details(self) -> str:
        return f"{self.message} {self.standing}".rstrip()


def _figures(record: dict[str, Any]) -> str:
    return summary(record.get("figures", {}), record.get("estimates", ()))


def tally(results: Sequence[Result]) -> str:
    return ", ".join(f"{count} {status}" for status, count in Counter(result.status for result in results).items())


def junit(results: Sequence[Result]) -> bytes:
    kinds = Counter(_ELEMENTS.get(result.status) for result in results)
    counts = {
        "tests": len(results),
        "failures": kinds["failure"],
        "errors": kinds["error"],
        "skipped": kinds["skipped"],
    }
    totals = {key: str(value) for key, value in counts.items()} | {"time": f"{sum(r.seconds for r in results):.1f}"}
    root = ElementTree.Element("testsuites", totals)
    suite = ElementTree.SubElement(root, "testsuite", totals, name="olive-ext nightly")
    for result in results:
        case = ElementTree.SubElement(suite, "testcase", classname="nightly", name=result.name)
        case.set("time", f"{result.seconds:.1f}")
        if kind := _ELEMENTS.get(result.status):
            ElementTree.SubElement(case, kind, message=_NOT_XML.sub("?", result.details), type=result.status)
        lines = filter(
            None, (None if kind else result.details, _figures(result.record), result.log and f"Log: {result.log}")
        )
        ElementTree.SubElement(case, "system-out").text = _NOT_XML.sub("?", "\n".join(lines))
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, "utf-8", xml_declaration=True))


def _plain(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$@#:])", r"\\\1", " ".join(text.split()))


def _cell(result: Result, name: str) -> str:
    now, before = (record.get("figures", {}).get(name) for record in (result.record, result.last or {}))
    if now is None:
        return "-"
    change = f" ({now / before - 1:+.0%})" if before and abs(now / before - 1) >= 0.005 else ""
    return f"{'about ' * (name in result.record.get('estimates', ()))}{shown(name, now)}{change}"


def markdown(results: Sequence[Result]) -> bytes:
    rows = [["job", "result", *map(title_of, _COLUMNS), "time", "details", "fallback"], ["---"] * (len(_COLUMNS) + 5)]
    for result in results:
        status = f"**{result.status}**" if result.is_bad else result.status
        details = _plain(result.message + (f" Log: {result.log}" if result.is_bad and result.log else ""))
        figures = (_cell(result, name) for name in _COLUMNS)
        rows.append(
            [_plain(result.name), status, *figures, f"{result.seconds:.0f} s", details, _plain(result.standing)]
        )
    heading = f"# Nightly, {time.strftime('%Y-%m-%d %H:%M UTC', time.gmtime())}\n\n{tally(results)}."
    table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    return f"{heading} Changes are against the model accepted before.\n\n{table}\n".encode(errors="replace")


def discard_results(folder: Path) -> None:
    """Which takes no room on the disk."""
    for name in _FILES:
        with suppress(FileNotFoundError, NotADirectoryError):
            (folder / name).unlink()


def save_results(folder: Path, results: Sequence[Result]) -> None:
    """Both files, or neither."""
    try:
        for name, content in zip(_FILES, (junit(results), markdown(results)), strict=True):
            write_atomically(folder / name, content)
    except OSError as error:
        discard_results(folder)
        raise OliveExtError(
            f"The results cannot be written to {folder}: {error.strerror}. Free some space, or set another 'folder'."
        ) from None
