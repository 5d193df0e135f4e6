"""What Prometheus reads."""

from collections.abc import Callable, Sequence
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from olive_ext.runtime.generation import Generation
from olive_ext.serve.service import Service

_SECONDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180)


def _cache_tokens(service: Service) -> int:
    cache = service.model.scheduler.cache
    return len(cache) * cache.length


class Metrics:
    def __init__(self, services: Sequence[Service]) -> None:
        registry = self.registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._ended = Counter("olive_ext_requests", "Generations, by how they ended.", ["outcome"], registry=registry)
        self._tokens = Counter("olive_ext_tokens", "Tokens, by their kind.", ["kind"], registry=registry)
        self._first = Histogram(
            "olive_ext_first_token_seconds", "Time to the first token.", buckets=_SECONDS, registry=registry
        )
        self._whole = Histogram(
            "olive_ext_generation_seconds", "Time to the last token.", buckets=_SECONDS, registry=registry
        )

        def total(count: Callable[[Service], int]) -> int:
            return sum(map(count, services))

        for name, meaning, count in (
            ("running_requests", "Generations that hold a slot.", lambda one: len(one.running())),
            ("waiting_requests", "Generations in the queue.", lambda one: len(one.waiting())),
            ("slots", "The most generations at once.", lambda one: one.model.max_batch),
            ("cache_tokens", "The size of the cache.", _cache_tokens),
        ):
            Gauge(f"olive_ext_{name}", meaning, registry=registry).set_function(partial(total, count))

    def record_embedded(self, tokens: int) -> None:
        self._tokens.labels("embedded").inc(tokens)

    def record(self, generation: Generation) -> None:
        self._ended.labels(generation.finish_reason).inc()
        if generation.pieces:
            self._tokens.labels("prompt").inc(generation.prompt_tokens)
            self._tokens.labels("reused").inc(generation.reused_tokens)
            self._tokens.labels("generated").inc(len(generation.pieces))
            self._tokens.labels("drafted").inc(generation.drafted_tokens)
            self._tokens.labels("accepted").inc(generation.accepted_tokens)
            self._first.observe(generation.first_token_seconds)
            self._whole.observe(generation.seconds)
