"""The quality measures as an Olive evaluator."""

from pathlib import Path
from typing import Any

from olive.evaluator.metric_result import MetricResult, SubMetricResult, flatten_metric_result
from olive.evaluator.olive_evaluator import OliveEvaluator
from olive.evaluator.registry import Registry

from olive_ext.errors import OliveExtError, nearest
from olive_ext.layerwise.quality import HIGHER_IS_BETTER
from olive_ext.workflow.cache import Cache
from olive_ext.workflow.config import Workflow
from olive_ext.workflow.evaluation import DEFAULT_TOKENS, evaluate
from olive_ext.workflow.source import Source, source_at

NAME = "StreamingQualityEvaluator"
_OPTIONS = ("reference", "text", "tokens")


@Registry.register(NAME)
class StreamingQualityEvaluator(OliveEvaluator):
    def __init__(
        self, reference: Any, cache_dir: str, text: str | None = None, tokens: int = DEFAULT_TOKENS, **others: Any
    ) -> None:
        super().__init__(**others)
        self._reference = (
            Source.of(reference) if isinstance(reference, dict) else source_at(reference, prefer_checkpoint=True)
        )
        self._text, self._tokens, self._cache = Path(text) if text else None, tokens, Cache(Path(cache_dir))

    def evaluate(self, model: Any, metrics: list[Any], device: Any = None, execution_providers: Any = None) -> Any:
        figures = evaluate(Source.of(model.to_json()), self._reference, self._text, self._tokens, self._cache).figures

        def result(measure: Any) -> Any:
            value = figures[str(measure.name)].value
            return SubMetricResult(value=value, priority=measure.priority, higher_is_better=measure.higher_is_better)

        by_metric = {
            metric.name: {str(measure.name): result(measure) for measure in metric.sub_types} for metric in metrics
        }
        return flatten_metric_result({name: MetricResult.model_validate(found) for name, found in by_metric.items()})


def completed(entry: Any, workflow: Workflow) -> Any:
    """Our evaluator's entry in a workflow, with what it leaves out filled in. Any other is returned as it is."""
    if not isinstance(entry, dict) or str(entry.get("type")).lower() != NAME.lower():
        return entry
    options = {key: value for key, value in entry.items() if key not in ("type", "metrics", "type_args", "name")}
    options |= entry.get("type_args") or {}
    for key in options:
        if key not in _OPTIONS:
            raise OliveExtError(f"{NAME} has no option '{key}'.{nearest(key, _OPTIONS)}")
    usual = [{"name": name, "priority": 1 if name == "kl" else -1} for name in HIGHER_IS_BETTER]
    metrics = entry.get("metrics") or [{"name": "quality", "sub_types": usual}]
    for metric in metrics:
        metric["type"] = "custom"
        for measure in metric.get("sub_types") or ():
            if (name := str(measure.get("name"))) not in HIGHER_IS_BETTER:
                raise OliveExtError(f"{NAME} measures {', '.join(HIGHER_IS_BETTER)}, not '{name}'.")
            # Olive cannot serialize a custom measure without a metric_config.
            measure |= {"higher_is_better": HIGHER_IS_BETTER[name], "metric_config": {}}
    defaults = {"reference": workflow.source.to_json(), "cache_dir": str(workflow.cache)}
    return {"type": NAME, "type_args": defaults | options, "metrics": metrics}
