"""Runs a workflow through our subclass of Olive's engine, from parsing it to delivering its best model."""

import copy
import tempfile
import time
from pathlib import Path
from typing import Any

from olive.cache import CacheConfig
from olive.engine.config import EngineConfig
from olive.engine.output import WorkflowOutput
from olive.engine.packaging.packaging_generator import generate_output_artifacts
from olive.hardware import AcceleratorSpec
from olive.logging import set_default_logger_severity
from olive.package_config import OlivePackageConfig
from olive.workflows.run.config import RunConfig
from pydantic import ValidationError

from olive_ext.checkpoints.locations import pinned
from olive_ext.common.console import say
from olive_ext.common.documents import describe_invalid
from olive_ext.errors import OliveExtError, nearest
from olive_ext.formats.footprint import EXTRA
from olive_ext.formats.output_folder import OutputFolder
from olive_ext.olive_integration import evaluator as quality
from olive_ext.olive_integration.engine import StreamingEngine
from olive_ext.olive_integration.judging import rank_every_goal
from olive_ext.olive_integration.opening import load_with_data
from olive_ext.transforms.source import Source
from olive_ext.workflow import footprint
from olive_ext.workflow.cache import Cache, digest_of
from olive_ext.workflow.config import Overrides, Workflow
from olive_ext.workflow.delivery import deliver
from olive_ext.workflow.run import Outcome, admit, builder_for, conclude, first_node, record

_QUIET = 2


def _check_stock_options(config: Any, table: Any, accelerator: Any) -> None:
    for entry in (entry for alternatives in config.passes.values() for entry in alternatives):
        kind = table.import_pass_module(entry.type)
        if not kind.__module__.startswith("olive_ext"):
            known = kind.default_config(accelerator)
            for option in entry.config or {}:
                if option not in known:
                    raise OliveExtError(f"{kind.__name__} has no option '{option}'.{nearest(option, known)}")


def _parsed(workflow: Workflow) -> Any:
    document = copy.deepcopy(workflow.document)
    named = document.get("evaluators") or {}
    named.update({name: quality.completed(entry, workflow) for name, entry in named.items()})
    chosen = document["evaluator"] = quality.completed(document.get("evaluator"), workflow)
    chosen = named.get(chosen) if isinstance(chosen, str) else chosen
    if quality.is_ours(chosen):
        document.setdefault("evaluate_input_model", False)  # it is the reference
    rank_every_goal(document)
    try:
        return RunConfig.parse_file_or_obj(document)
    except ValidationError as error:
        raise OliveExtError(f"Olive rejects the workflow: {describe_invalid(error)}.") from None


def _deliver_best(engine: StreamingEngine, accelerator: Any, settings: Any) -> tuple[Any, Outcome]:
    workflow, output = engine.workflow, WorkflowOutput(accelerator, engine.footprint)
    best = output.get_best_candidate()
    if best is None or (best.metrics and not best.metrics["if_goals_met"]):
        scored = [node for node in engine.footprint.nodes.values() if node.metrics]
        measured = f" The last one measured {' '.join(str(scored[-1].metrics.value).split())}." if scored else ""
        absent = engine.nodes[scored[-1].model_id][EXTRA].get("absent") if scored else None
        lacking = f" It has no {', '.join(absent)}: {next(iter(absent.values()))}" if absent else ""
        cause = f" The last failure was: {engine.failures[-1]}" if engine.failures else ""
        raise OliveExtError(f"No model meets the workflow's goals.{measured}{lacking}{cause}")
    source, node = Source.of(best.olive_model_config), engine.nodes[best.model_id]
    if engine.delivered:
        size, reused = engine.delivered.size, engine.delivered.reused
    else:
        node[EXTRA]["cached"] = footprint.place_of(source)
        source, size, reused = deliver(engine.builder, source, workflow.output)
    best._update_with_model_config(source.to_json())
    node["model_config_data"] = source.to_record()
    node[EXTRA] |= {**footprint.place_of(source), "size_bytes": size}
    if settings.packaging_config:
        generate_output_artifacts(settings.packaging_config, output, workflow.output)
    return output, Outcome(workflow.output, size, reused, engine.finished_nodes())


def run_with_engine(workflow: Workflow, package_config: Any = None, started: float | None = None) -> Any:
    """Returns Olive's WorkflowOutput."""
    started, builder = started or time.time(), builder_for(workflow)
    table = OlivePackageConfig.parse_file_or_obj(package_config or OlivePackageConfig.get_default_config_path())
    config = _parsed(workflow)
    settings = config.engine
    accelerator = AcceleratorSpec("gpu" if workflow.provider.is_gpu else "cpu", workflow.provider.name)
    set_default_logger_severity(workflow.document.get("log_severity_level", _QUIET))
    _check_stock_options(config, table, accelerator)
    if settings.enable_shared_cache:
        raise OliveExtError("A workflow with streaming passes cannot honour 'enable_shared_cache'. Remove it.")

    with OutputFolder(workflow.output).held(), pinned(builder.pins), tempfile.TemporaryDirectory() as scratch:
        report = admit(workflow, builder)
        engine = StreamingEngine(
            **{name: getattr(settings, name) for name in EngineConfig.model_fields if name != "evaluator"},
            olive_config=table,
            cache_config=CacheConfig(cache_dir=str(Cache(workflow.cache).root / "olive")),
        )
        judged = bool(settings.evaluator or any(e.evaluator for entries in config.passes.values() for e in entries))
        engine.prepare(workflow, builder, report, direct=not judged)
        engine.set_input_passes_configs(config.passes)
        engine.initialize(settings.log_to_file, settings.log_severity_level)
        engine.evaluator_config = settings.evaluator  # only now, because Olive fails to copy a custom metric
        for repository in report.repositories:
            repository.fetch()
        first = first_node(workflow, report)
        if not report.repositories:  # a kind of input that only Olive can open
            first["model_id"] = digest_of(config.input_model.get_model_id())
        input_id = engine.note([first])
        engine.footprint.input_model_id = input_id
        with engine._create_system():
            if settings.evaluator and settings.evaluate_input_model:
                engine._evaluate_model(config.input_model, input_id, engine.evaluator_config, accelerator)
            run = engine._run_search if engine.search_strategy else engine._run_no_search
            run(config.input_model, input_id, accelerator, Path(scratch))

        try:
            output, outcome = _deliver_best(engine, accelerator, settings)
        except Exception:
            say(f"Footprint:   {record(workflow, engine.finished_nodes())}")
            raise
    best = output.get_best_candidate()
    if best.metrics_value and "figures" not in engine.nodes[best.model_id][EXTRA]:
        say("Metrics:     " + ", ".join(f"{name} {found['value']}" for name, found in best.metrics_value.items()))
    conclude(workflow, report, outcome, started)
    if workflow.is_search:
        say(f"Candidate:   {engine.nodes[best.model_id][EXTRA]['label']}. For a budget, use `olive-ext select`.")
    return output


def run_document(document: dict[str, Any], name: str, package_config: Any) -> Any:
    table = OlivePackageConfig.parse_file_or_obj(package_config).passes if package_config else ()
    return run_with_engine(load_with_data(document, name, Overrides(extra_passes=table)), package_config)
