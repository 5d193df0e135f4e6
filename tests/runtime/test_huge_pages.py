"""A loaded model moves into huge pages while it has no work."""

import platform
import re
import sys
from pathlib import Path

import pytest

from support.workflows import python

SETTING = Path("/sys/kernel/mm/transparent_hugepage/enabled")
SCRIPT = """
import threading, time
from olive_ext.runtime import Model

def huge():
    return int(next(line for line in open("/proc/self/smaps_rollup") if "AnonHuge" in line).split()[1]) << 10

model, job = Model({folder!r}, threads=1, quick_start=True), dict(max_tokens=3, log_probs=True, temperature=0)
answer, before = model.stream([5], **job), huge()
time.sleep(0.7)
assert huge() == before
answer.wait()
for thread in set(threading.enumerate()) - {{threading.current_thread()}}:
    thread.join(60)
assert model.generate([5], **job).log_probs == answer.log_probs
print(huge() - before)
"""


def can_move():
    release = tuple(map(int, re.findall(r"\d+", platform.release())[:2]))
    return sys.platform == "linux" and release >= (6, 1) and SETTING.exists() and "[madvise]" in SETTING.read_text()


@pytest.mark.skipif(not can_move(), reason="needs a Linux that gives huge pages on request")
def test_weights_move_in_a_pause_and_the_answer_stays(smol):
    assert int(python(SCRIPT.format(folder=str(smol)))) > next(smol.glob("*.data")).stat().st_size / 2
