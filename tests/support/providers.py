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
    assert max(map(error, found, expected, strict=True)) < LIMIT
    return on_gpu


def assert_batches_agree(folder, kind):
    """Prompts that share a start join a running batch, one is cancelled, and each gets what it gets alone."""
    rng, options = np.random.default_rng(0), {"max_tokens": 12, "log_probs": True, "end_ids": []}
    shared = rng.integers(3, 300, 140).tolist()
    prompts = [shared[:start] + rng.integers(3, 300, more).tolist() for start in (0, 140) for more in (1, 9, 40, 110)]
    model, lone = (Model(folder, provider=kind, max_batch=6, threads=1) for _ in range(2))
    alone, sizes, started, real = [], [], [], model._backend._step
    model._backend._step = lambda *given: sizes.append(len(given[1])) or real(*given)
    for prompt in prompts:
        lone.scheduler.cache.forget()
        alone.append(lone.generate(prompt, **options))
    for prompt in prompts * 2:
        started.append(model.stream(prompt, **options))
        model.scheduler.advance()
    started[1].cancel()
    while model.scheduler.advance():
        pass
    del model._backend._step
    assert model.max_batch == 6 and sum(one.reused_tokens for one in started) >= 256
    for one, expected in zip(started[2:], (alone * 2)[2:], strict=True):
        assert (one.tokens, one.log_probs) == (expected.tokens, expected.log_probs)
    return max(sizes)


def assert_edits_are_right(folder, kind, tolerance):
    """What is reused of a conversation that goes on, is asked again, and is edited late and early."""
    model, fresh = (Model(folder, provider=kind, threads=1) for _ in range(2))
    options, prompt = {"max_tokens": 4, "log_probs": True, "end_ids": []}, list(range(3, 283))

    def reused(tokens):
        fresh.scheduler.cache.forget()
        found, expected = model.generate(tokens, repeatable=False, **options), fresh.generate(tokens, **options)
        np.testing.assert_allclose(found.log_probs[0], expected.log_probs[0], atol=tolerance)
        return found.reused_tokens, found.sequence

    _, first = reused(prompt)
    turns = [*first, 7, 8], prompt, [*prompt[:270], 9, 9], [*prompt[:200], 9], prompt[:200], prompt[:128]
    assert [reused(tokens)[0] for tokens in turns] == [len(first) - 1, 256, 256, 0, 128, 0]


def assert_drafts_verify(folder, kind, limit):
    """A draft's logits are those of single steps, also after a wrong draft and between captured steps."""
    backend, ids = Model(folder, provider=kind, threads=1)._backend, np.random.default_rng(9).integers(3, 300, 20)
    backend.resize(1, 24, ())
    backend.run(0, ids[None, :4], np.array([4]), None)
    expected = [backend.run(0, ids[None, n : n + 1], np.array([n + 1]), None)[0].astype("f4") for n in range(4, 20)]
    backend.verify(0, [7] * 12, 16)
    found = [*backend.verify(0, ids[4:9].tolist(), 9).astype("f4"), *backend.verify(0, ids[9:14].tolist(), 14).copy()]
    found += [backend.run(0, ids[None, n : n + 1], np.array([n + 1]), None)[0].copy() for n in range(14, 20)]
    assert backend.verifies and error(np.array(found, "f4"), np.array(expected)) < limit
