"""The time left that a long step prints."""

import re
from types import SimpleNamespace

import pytest

from olive_ext.common import console


@pytest.mark.parametrize("pauses", [{}, {1: 5, 3: 6, 4: 5}, {150: 16}], ids=["steady", "a slow start", "a late pause"])
def test_an_estimate_is_fair_or_absent(monkeypatch, capsys, pauses):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(console, "time", SimpleNamespace(monotonic=lambda: clock.now))
    estimates = []
    with console.progress("Writing", 1000) as advance:
        for step in range(1000):
            clock.now += 0.03 + pauses.get(step, 0)
            advance(1)
            if found := re.search(r"(\d+) s left", capsys.readouterr().out):
                estimates.append((int(found[1]), 0.03 * (999 - step)))
    assert len(estimates) > 2
    assert all(said == pytest.approx(true, abs=1) for said, true in estimates)
