"""Olive's engine for workflows that mix streaming passes with stock ones, evaluators or a search.

Olive still parses the workflow, searches, evaluates and runs its passes. This subclass replaces its cache and its
saving, joins neighbouring streaming passes into one write, and lets no failure pass for a success.
"""

import json
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import groupby
from typing import Any

from olive.engine import Engine
from olive.evaluator.metric_result import joint_metric_key
from olive.model import ModelConfig

from olive_ext.common.console import say
from olive_ext.errors import OliveExtError, explain
from olive_ext.formats.footprint import EXTRA, Node
from olive_ext.formats.output_folder import OutputFolder
from olive_ext.hardware.usage import Usage
from olive_ext.olive_integration.judging import StrictFootprint
from olive_ext.olive_integration.stock import StockRunner
from olive_ext.preflight.report import Report
from olive_ext.selection.figures import summary
from olive_ext.transforms.registry import Step
from olive_ext.transforms.source import Source
from olive_ext.workflow import footprint
from olive_ext.workflow.build import Builder, Built
from olive_ext.workflow.cache import Cache, digest_of
from olive_ext.workflow.config import Workflow, make_step
from olive_ext.workflow.forecast import run_preflight
from olive_ext.workflow.goals import goals_in


class StreamingEngine(Engine):
    def prepare(self, workflow: Workflow, builder: Builder, report: Report, *, direct: bool) -> None:
        """`direct` means that nothing follows the last pass, so a streaming one can write the output itself."""
        self.workflow, self.builder, self.report, self.direct = workflow, builder, report, direct
        self.stock = StockRunner(builder, Cache(workflow.cache))
        self.nodes: dict[str, Node] = {}
        self.delivered: Built | None = None
        self.failures: list[str] = []
        self.footprint = StrictFootprint()

    def _steps(self) -> Iterator[Step]:
        for name, entry in self.computed_passes_configs.items():
            step = make_step(name, {"type": entry.type}, self.olive_config.passes)
            options = entry.config.model_dump() if step.transform else {}
            yield make_step(name, {"type": entry.type, **options}) if step.transform else step

    def note(self, nodes: list[Node]) -> str:
        for node in nodes:
            self.nodes.setdefault(node["model_id"], node)
            known = {key: value for key, value in node.items() if key not in (EXTRA, "model_config_data")}
            if node["model_id"] not in self.footprint.nodes:
                self.footprint.record(model_config=node["model_config_data"], **known)
        return str(nodes[-1]["model_id"])

    def _stream(self, source: Source, steps: list[Step], held: ExitStack, *, last: bool) -> Built:
        planned = self.report.plan
        same = (
            planned
            and source is self.workflow.source
            and [s.step.transform for s in planned.passes] == [step.transform for step in steps]
        )
        plan = planned if planned and same else self.builder.plan(source, steps, final=last)
        if last and self.direct:
            self.delivered = self.builder.build(source, plan, self.workflow.output, final=True)
            return self.delivered
        for repository in plan.repositories:
            repository.fetch()
        path = Cache(self.workflow.cache).folder_for(self.builder.key(source, plan))
        held.enter_context(OutputFolder(path).held())
        return self.builder.build(source, plan, path, final=last)

    def _run_passes(self, model_config: Any, model_id: str, accelerator_spec: Any) -> tuple[bool, Any, list[str]]:
        steps = list(self._steps())
        label, ids = footprint.label_of(steps), list[str]()
        try:
            with ExitStack() as held:  # the cache's folders, until the passes and the evaluator have read them
                source = self._run_chain(steps, model_config, model_id, accelerator_spec, held, ids)
                self.nodes[ids[-1]][EXTRA]["label"] = label
                evaluator = self.evaluator_for_pass(steps[-1].name)
                return False, evaluator and self._judge(source, ids[-1], evaluator, accelerator_spec), ids
        except Exception as error:
            if not self.workflow.is_search:
                raise
            self.failures.append(explain(error))
            say(f"The candidate {label} failed: {self.failures[-1]}")
            if len(ids) < len(steps):
                step, parent = steps[-1], ids[-1] if ids else model_id
                ends = parent, digest_of(parent, [(step.type, step.options) for step in steps])
                ids.append(self.note([footprint.pass_node(ends, step.type, step.options, Usage(), None, 0)]))
            self.nodes[ids[-1]][EXTRA] |= {"label": label, "failure": self.failures[-1]}
            return True, None, ids

    def _run_chain(
        self, steps: list[Step], config: Any, model_id: str, accelerator: Any, held: ExitStack, ids: list[str]
    ) -> Source:
        """Adds to `ids` as it goes."""
        first = model_id == self.footprint.input_model_id
        source = self.workflow.source if first else Source.of(config.to_json())
        if first and self.workflow.is_search and any(step.transform is None for step in steps):
            run_preflight(replace(self.workflow, steps=steps), self.builder).require_fit()
        for streaming, group in groupby(steps, lambda step: step.transform is not None):
            run = list(group)
            if streaming:
                built = self._stream(source, run, held, last=run[-1].name == self.workflow.steps[-1].name)
                nodes = footprint.built_nodes(model_id, built)
                source, model_id = built.result, self.note(nodes)
                ids += [node["model_id"] for node in nodes]
                continue
            source = source.spelled_out() if source is self.workflow.source else source
            for step in run:
                entry = self.computed_passes_configs[step.name]
                kind = self.olive_config.import_pass_module(entry.type)
                if not kind.validate_config(entry.config, accelerator):
                    raise OliveExtError(
                        f"Olive's {step.type} rejects its options for {self.workflow.provider.title}. "
                        "Run with --log_level 1 to see its reason."
                    )
                instance = kind(accelerator, entry.config, self.get_host_device())
                system = self.target if instance.run_on_target else self.host_for_pass(step.name)
                source, node = self.stock.run(instance, system, source, model_id, held)
                ids.append(model_id := self.note([node]))
        return source

    def _judge(self, source: Source, model_id: str, evaluator: Any, accelerator: Any) -> Any:
        signal = self._evaluate_model(ModelConfig.from_json(source.to_json()), model_id, evaluator, accelerator)
        ours = self.nodes[model_id][EXTRA]
        ours |= getattr(signal, "_record", None) or {}
        if "failure" in ours:
            self.footprint.nodes[model_id].metrics = None
            raise OliveExtError(ours["failure"])
        if "figures" in ours:
            say(f"Measured {ours['label']}: {summary(ours['figures'], ours['estimates'])}.")
        return signal

    def resolve_goals(self, input_model_config: Any, input_model_id: str, metrics: Any, accelerator_spec: Any) -> Any:
        """Olive drops thresholds, and every goal after a measure that has none."""
        measures = {joint_metric_key(metric.name, one.name): one for metric in metrics for one in metric.sub_types}
        goals = [goal for goal in goals_in(self.workflow.document) if goal.metric in measures]
        baseline = {}
        if any(goal.is_relative for goal in goals):
            if self.evaluator_config is None or self.evaluator_config.type == "StreamingCandidateEvaluator":
                raise OliveExtError("This evaluator cannot measure the input model, so its goals must be thresholds.")
            measured = self._evaluate_model(input_model_config, input_model_id, self.evaluator_config, accelerator_spec)
            baseline = {name: found.value for name, found in measured.root.items()}
        return {
            goal.metric: goal.limit(
                baseline.get(goal.metric, 0), higher_is_better=measures[goal.metric].higher_is_better
            )
            for goal in goals
        }

    def finished_nodes(self) -> list[Node]:
        for model_id, node in json.loads(self.footprint.to_json()).items():
            self.nodes[model_id] |= {key: node[key] for key in ("metrics", "is_pareto_frontier")}
        return list(self.nodes.values())

    def _load_model(self, model_id: str) -> Any:
        described = self.nodes[model_id]["model_config_data"]
        assert described is not None
        return ModelConfig.from_json(described)

    def _load_evaluation(self, model_id: str) -> Any:
        """Olive would reuse a result whatever the evaluator's options, so each run evaluates afresh."""
        return None

    def _cache_evaluation(self, model_id: str, signal: Any) -> None:
        return None
