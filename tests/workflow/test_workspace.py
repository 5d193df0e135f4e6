"""Builds of one model into several folders share a workspace in the cache."""

import time
from concurrent.futures import ThreadPoolExecutor

from olive_ext.workflow.cache import Cache


def test_a_run_that_waits_gets_the_workspace_that_the_last_one_removed(tmp_path):
    def work(number):
        with Cache(tmp_path).workspace("key", resume=True) as folder:
            (folder / "mine").write_text(str(number))
            time.sleep(0.1)
            return int((folder / "mine").read_text())

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [0, 1, 2, 3]
