import os

os.environ.update(CI="1", ORT_DISABLE_TELEMETRY="1", TOKENIZERS_PARALLELISM="false", TRANSFORMERS_VERBOSITY="error")

import pytest
import torch

from support import checkpoints

torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    """Runs leave footprints and a cache in the current folder."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A small random Llama that no test changes."""
    return checkpoints.make(tmp_path_factory.mktemp("llama"), "llama")


@pytest.fixture
def own_llama(tmp_path):
    """One that the test may damage."""
    return checkpoints.make(tmp_path / "checkpoint", "llama")
