"""Our measures as Olive evaluators."""

from collections.abc import Mapping
from typing import Any, ClassVar

from olive.evaluator.metric_result import MetricResult, SubMetricResult, joint_metric_key
from olive.evaluator.olive_evaluator import OliveEvaluator
from olive.evaluator.registry import Registry

from olive_ext.errors import OliveExtError, nearest
from olive_ext.selection.figures import FIGURES
from olive_ext.selection.measuring import Method, measure, score
from olive_ext.transforms.source import Source, source_at
from olive_ext.workflow.config import Workflow
from olive_ext.workflow.evaluation import DEFAULT_TOKENS

_OPTIONS = ("reference", "text", "tokens")


class Measured(MetricResult):
    """Carries to the footprint what Olive's metrics have no place for."""

    _record: dict[str, Any] | None = None


def _result(metrics: list[Any], values: Mapping[str, float]) -> Any:
    return Measured.model_validate(
        {
            joint_metric_key(metric.name, one.name): SubMetricResult(
                value=values[str(one.name)], priority=one.priority, higher_is_better=one.higher_is_better
            )
            for metric in metrics
            for one in metric.sub_types
            if str(one.name) in values
        }
    )


@Registry.register("StreamingQualityEvaluator")
class StreamingQualityEvaluator(OliveEvaluator):
    groups: ClassVar[tuple[str, ...]] = ("quality",)

    def __init__(
        self, reference: Any, cache_dir: str, text: str | None = None, tokens: int = DEFAULT_TOKENS, **others: Any
    ) -> None:
        super().__init__(**others)
        source = Source.of(reference) if isinstance(reference, dict) else source_at(reference, prefer_checkpoint=True)
        self._method = Method(source.to_json(), text, tokens, cache_dir)

    def evaluate(self, model: Any, metrics: list[Any], device: Any = None, execution_providers: Any = None) -> Any:
        return _result(metrics, score(model.to_json(), *self._method)["figures"])


@Registry.register("StreamingCandidateEvaluator")
class StreamingCandidateEvaluator(StreamingQualityEvaluator):
    groups: ClassVar[tuple[str, ...]] = ("quality", "cost", "speed")

    def evaluate(self, model: Any, metrics: list[Any], device: Any = None, execution_providers: Any = None) -> Any:
        provider = execution_providers[0] if isinstance(execution_providers, list) else execution_providers
        record = measure(model.to_json(), str(getattr(provider, "value", provider)), self._method)
        result = _result(metrics, record["figures"])
        result._record = record
        return result


_KINDS = {kind.__name__.lower(): kind for kind in (StreamingQualityEvaluator, StreamingCandidateEvaluator)}


def is_ours(entry: Any) -> bool:
    return isinstance(entry, dict) and str(entry.get("type")).lower() in _KINDS


def completed(entry: Any, workflow: Workflow) -> Any:
    """Our evaluator's entry in a workflow, with what it leaves out filled in. Any other is returned as it is."""
    if not is_ours(entry):
        return entry
    kind = _KINDS[entry["type"].lower()]
    options = {key: value for key, value in entry.items() if key not in ("type", "metrics", "type_args", "name")}
    options |= entry.get("type_args") or {}
    for key in options:
        if key not in _OPTIONS:
            raise OliveExtError(f"{kind.__name__} has no option '{key}'.{nearest(key, _OPTIONS)}")
    known = {name: figure for name, figure in FIGURES.items() if figure.group in kind.groups}
    metrics = entry.get("metrics") or [
        {
            "name": group,
            "sub_types": [
                {"name": name, "priority": 1 if name == "kl" else -1} for name in known if known[name].group == group
            ],
        }
        for group in kind.groups
    ]
    for metric in metrics:
        metric["type"] = "custom"
        for one in metric.get("sub_types") or ():
            if (name := str(one.get("name"))) not in known:
                raise OliveExtError(f"{kind.__name__} measures {', '.join(known)}, not '{name}'.")
            # Olive cannot serialize a custom measure without a metric_config.
            one |= {"higher_is_better": known[name].higher_is_better, "metric_config": {}}
    defaults = {"reference": workflow.source.to_json(), "cache_dir": str(workflow.cache)}
    return {"type": kind.__name__, "type_args": defaults | options, "metrics": metrics}
