"""What Prometheus reads."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from olive_ext.runtime.generation import Generation
from olive_ext.serve.service import Service

_SECONDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180)


class Metrics:
    def __init__(self, service: Service) -> None:
        registry = self.registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._ended = Counter("olive_ext_requests", "Generations, by how they ended.", ["outcome"], registry=registry)
        self._tokens = Counter("olive_ext_tokens", "Tokens: prompt, reused, generated.", ["kind"], registry=registry)
        self._first = Histogram(
            "olive_ext_first_token_seconds", "Time to the first token.", buckets=_SECONDS, registry=registry
        )
        self._whole = Histogram(
            "olive_ext_generation_seconds", "Time to the last token.", buckets=_SECONDS, registry=registry
        )
        rows = service.model.scheduler.cache
        for name, meaning, count in (
            ("running_requests", "Generations that hold a slot.", lambda: len(service.running())),
            ("waiting_requests", "Generations in the queue.", lambda: len(service.waiting())),
            ("slots", "The most generations at once.", lambda: service.model.max_batch),
            ("cache_tokens", "The size of the cache.", lambda: len(rows) * rows.length),
        ):
            Gauge(f"olive_ext_{name}", meaning, registry=registry).set_function(count)

    def record(self, generation: Generation) -> None:
        self._ended.labels(generation.finish_reason).inc()
        if generation.pieces:
            self._tokens.labels("prompt").inc(generation.prompt_tokens)
            self._tokens.labels("reused").inc(generation.reused_tokens)
            self._tokens.labels("generated").inc(len(generation.pieces))
            self._first.observe(generation.first_token_seconds)
            self._whole.observe(generation.seconds)
