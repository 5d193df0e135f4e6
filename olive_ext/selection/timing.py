"""Times a model in this process, which imports nothing else, so that its peak memory is the model's."""

import statistics
import time
from typing import Any

import numpy as np

from olive_ext.hardware.usage import peak_bytes
from olive_ext.runtime.generation import Generation
from olive_ext.runtime.model import Model
from olive_ext.selection.figures import FIRST_TOKEN, MEMORY, SPEED

PROMPT_TOKENS, NEW_TOKENS = 128, 64
_ROUNDS, _LEAST_ROUNDS, _ENOUGH_SECONDS = 7, 3, 10


def time_model(path: str, provider: str | None, context: int) -> dict[str, Any]:
    """Medians, and each one's spread as a share of it."""
    start = time.perf_counter()
    model = Model(path, provider=provider, context=context, speculation=False)
    figures = {"load_seconds": time.perf_counter() - start}
    length = context * PROMPT_TOKENS // (PROMPT_TOKENS + NEW_TOKENS)
    random, rounds, start = np.random.default_rng(0), list[Generation](), time.perf_counter()
    while len(rounds) <= (_LEAST_ROUNDS if time.perf_counter() - start > _ENOUGH_SECONDS else _ROUNDS):
        prompt = random.integers(model.folder.vocab, size=length).tolist()
        rounds.append(model.generate(prompt, max_tokens=context - length, end_ids=[], model_defaults=False))
    spread = {}
    for name in (SPEED, FIRST_TOKEN):
        values = [getattr(generation, name) for generation in rounds[1:]]  # the first warms up
        low, figures[name], high = statistics.quantiles(values, method="inclusive")
        spread[name] = (high - low) / figures[name]
    if not any(device.provider.is_gpu for device in model.devices):
        figures[MEMORY] = peak_bytes()
    return {"figures": figures, "spread": spread, "device": model.place}
