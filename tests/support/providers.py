"""Holding a GPU provider to the CPU's results on the same folder."""

import numpy as np

from olive_ext.runtime import Model
from support.decoding import error

LIMIT = 2e-2


def logits(model, prompts=(11, 3), steps=5, prefix=None):
    """After each prompt, and after each of some further tokens."""
    backend, found = model._backend, []
    for count in prompts:
        ids = np.random.default_rng(count).integers(3, 300, (1, count + steps))
        backend.resize(1, model.context, ())
        for start, stop in [(0, count), *((index, index + 1) for index in range(count, count + steps))]:
            found.append(backend.run(0, ids[:, start:stop], np.array([stop]), prefix).astype(np.float32))
    return np.concatenate(found)


def assert_right_on(kind, folder, context=32, **options):
    on_gpu, on_cpu = (Model(folder, provider=name, context=context, threads=1) for name in (kind, "cpu"))
    assert [device.provider.kind for device in on_gpu.devices] == [kind]
    found, expected = logits(on_gpu, **options), logits(on_cpu, **options)
    assert max(map(error, found, expected)) < LIMIT
    return on_gpu
