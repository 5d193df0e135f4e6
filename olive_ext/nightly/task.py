"""The two halves of a job. Each runs in a process of its own, in the jobs file's folder."""

from pathlib import Path
from typing import Any

from olive_ext.checkpoints.repository import files_used
from olive_ext.common.console import say
from olive_ext.common.documents import parse_json
from olive_ext.common.files import stamps_named_in
from olive_ext.errors import OliveExtError
from olive_ext.formats.footprint import EXTRA, write_nodes
from olive_ext.formats.manifest import Manifest
from olive_ext.hardware.disk import disk_shortfalls
from olive_ext.hardware.identity import this_machine
from olive_ext.nightly import judging
from olive_ext.nightly.chatting import Reach, reach_of, try_chat
from olive_ext.nightly.jobs import Job
from olive_ext.nightly.store import FOOTPRINTS, MODEL
from olive_ext.olive_integration.start import open_workflow, run_workflow
from olive_ext.selection.budget import Limits
from olive_ext.selection.choosing import choose
from olive_ext.selection.figures import KL, SPEED
from olive_ext.selection.groups import Scope, groups_of
from olive_ext.selection.handover import hand_over
from olive_ext.selection.measuring import Method, measure, time_alone
from olive_ext.selection.reading import read_footprints
from olive_ext.selection.timing import NEW_TOKENS, PROMPT_TOKENS
from olive_ext.workflow.cache import code_digest, digest_of
from olive_ext.workflow.config import Workflow
from olive_ext.workflow.run import builder_for, forecast

_RETIMINGS = 3


def _workflow(job: Job, run: Path, cache: str) -> Workflow:
    places = {"output": str(run / MODEL), "footprints": str(run / FOOTPRINTS), "cache": cache}
    limit = job.max_memory and str(job.max_memory)
    return open_workflow(job.workflow, model=job.model, adapter=job.adapter, max_memory=limit, **places)


def providers_of(jobs: list[dict[str, Any]]) -> list[str | None]:
    """None for a job whose workflow cannot be read."""
    found: list[str | None] = []
    for settings in jobs:
        try:
            found.append(_workflow(Job(**settings), Path(), "cache").provider.name)
        except OliveExtError:
            found.append(None)
    return found


def survey(settings: dict[str, Any], folder: str, cache: str) -> dict[str, Any]:
    """What the job needs, and a digest of all that its result depends on. Nothing large is read or downloaded."""
    job = Job(**settings)
    workflow = _workflow(job, Path(folder, "runs", "next"), cache)
    report = forecast(workflow, builder_for(workflow), PROMPT_TOKENS + NEW_TOKENS)
    inputs = [
        holder.revision or [(blob.name, blob.stamp) for blob in files_used([holder])] for holder in report.repositories
    ]
    document = {key: value for key, value in workflow.document.items() if key != "output_dir"}
    named = [job.text, *(document.get(key) for key in ("passes", "evaluator", "evaluators", "data_configs"))]
    named += [] if inputs else [workflow.source.location]
    asked = job.model_dump(exclude={"timeout", "tolerance", "max_memory"})
    on_cpu = report.running and not workflow.provider.is_gpu
    promoted = (Path(folder), report.plan.nbytes if report.plan else 0)
    over = report.problems if workflow.max_memory and report.memory > workflow.max_memory else []
    return {
        "fingerprint": digest_of(code_digest(), asked, document, inputs, list(stamps_named_in(named))),
        "provider": workflow.provider.name,
        "memory": max(report.memory, report.running.total if on_cpu and report.running else 0),
        "problems": over or disk_shortfalls([*report.writes, promoted]),
    }


def _measure_result(job: Job, workflow: Workflow) -> None:
    """Adds figures to the footprint of a workflow that has no evaluator of ours to take them."""
    file = max(workflow.footprints.glob("*.json"))
    nodes = parse_json(file.read_bytes(), str(file)).values()
    if not any("figures" in node[EXTRA] for node in nodes):
        delivered = next(
            node for node in reversed(nodes) if node[EXTRA].get("content") == Manifest.of(workflow.output).content
        )
        method = Method(workflow.source.to_json(), job.text, job.tokens, str(workflow.cache))
        say("Measuring the result.")
        delivered[EXTRA] |= measure(delivered["model_config_data"], workflow.provider.name, method)
        for node in nodes:  # the workflow has chosen already, by its own evaluator
            node[EXTRA] |= {"passed_over": True} if node is not delivered else {}
        write_nodes(file, nodes)


def _same_bytes(folders: list[Path]) -> bool:
    return len({Manifest.of(folder).content for folder in folders}) == 1


def _timed_regressions(job: Job, new: dict[str, Any], old: dict[str, Any], folders: list[Path]) -> list[str]:
    """A doubt is settled by timing both models again, here and in turn, which takes machine and drift out of it."""
    found = list(judging.regressions(new, old, job.tolerance, judging.TIMED))
    same_machine = new["machine"] == old["machine"]
    if SPEED not in new["figures"] or not old["intact"]:
        return found if same_machine else []
    if (same_machine and not found) or _same_bytes(folders):
        return []
    say("Timing the new model and the accepted one in turn.")
    rounds = [[time_alone(folder, new["provider"]) for folder in folders] for _ in range(_RETIMINGS)]
    now, before = new["retimed"] = [judging.best_of(list(timings)) for timings in zip(*rounds, strict=True)]
    return list(judging.regressions(now, before, job.tolerance, judging.TIMED))


def _judge(job: Job, record: dict[str, Any], last: dict[str, Any] | None, folders: list[Path]) -> dict[str, Any]:
    """`folders` has the new model and the accepted one."""
    say("Chatting with the result.")
    (reach, fault), before = try_chat(folders[0]), reach_of(last)
    record["chat"] = reach.name
    if last and before < Reach.answer:  # its record may not say, or a template was put there since
        copies = [folders[1]] if last["intact"] else [folders[1], folders[0].parents[1] / last["run"] / MODEL]
        before = max(before, *(try_chat(copy)[0] for copy in copies))
    worse = [f"chat no longer works ({fault.rstrip('.')})"] if reach < before else []
    notes = [f"It did not answer a chat turn: {fault}"] if fault and not worse else []
    if last:
        worse += judging.regressions(record, last, job.tolerance, judging.STEADY)
        worse = worse or _timed_regressions(job, record, last, folders)
    if last and not worse:
        notes += (
            f"Its {why}." for why in judging.excuses(record, last, job.tolerance, same_bytes=_same_bytes(folders))
        )
    return {"record": record, "regressions": worse, "notes": notes, "chat_before": before.name}


def build(settings: dict[str, Any], run: str, cache: str, accepted: str, last: dict[str, Any] | None) -> dict[str, Any]:
    """Leaves the job's pick in the run's folder. Returns its record, with any regressions."""
    job = Job(**settings)
    workflow = _workflow(job, Path(run), cache)
    run_workflow(workflow)
    _measure_result(job, workflow)
    candidates = [one for one in read_footprints([workflow.footprints]) if "passed_over" not in one.record]
    (group,) = groups_of(candidates, Scope())
    unranked = len(candidates) == 1 and KL not in candidates[0].figures  # one model needs no figure to be the best
    choice = choose(group, Limits(job.select.model_copy(update={"prefer": "size"}) if unranked else job.select))
    if choice.pick is None or choice.path is None:
        raise OliveExtError(choice.reason)
    say(choice.reason)
    hand_over(choice.pick, choice.path, workflow.output)
    kept: dict[str, Any] = {
        key: choice.pick.record[key] for key in ("absent", "spread", "text", "estimates") if key in choice.pick.record
    }
    record: dict[str, Any] = {
        "label": choice.pick.label,
        "figures": choice.pick.record["figures"],
        "provider": workflow.provider.name,
        "machine": this_machine()["id"],
        **kept,
    }
    return _judge(job, record, last, [workflow.output, Path(accepted)])
