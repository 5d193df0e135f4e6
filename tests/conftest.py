import contextlib
import os
import shutil

os.environ.update(CI="1", ORT_DISABLE_TELEMETRY="1", TOKENIZERS_PARALLELISM="false", TRANSFORMERS_VERBOSITY="error")
os.environ["HF_HUB_ETAG_TIMEOUT"] = "300"  # a huge one overflows in httpcore2, which would skip the real models

import pytest
import torch

from support import checkpoints
from support.workflows import run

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


def _built(factory, workflow, source):
    home = factory.mktemp("built")
    with contextlib.chdir(home):
        return run(workflow, source, home / "model")


@pytest.fixture(scope="session")
def long_llama(tmp_path_factory):
    """One whose context holds several pieces of a prompt, and whose template has special tokens."""
    made = checkpoints.make(tmp_path_factory.mktemp("long"), "llama", max_position_embeddings=640, num_hidden_layers=3)
    made.edit_tensors(lambda tensors: tensors["lm_head.weight"][2].zero_())  # so that answers run to their limit
    made.reload()
    template = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>\n{% endfor %}<s>assistant: "
    (made.path / "chat_template.jinja").write_text(template)
    return made


@pytest.fixture(scope="session")
def exact(tmp_path_factory, long_llama):
    return _built(tmp_path_factory, "llama_v2_cpu_fp32", long_llama.path)


@pytest.fixture(scope="session")
def quantized(tmp_path_factory, long_llama):
    return _built(tmp_path_factory, "llama_v2_cpu", long_llama.path)


@pytest.fixture(scope="session")
def smol(tmp_path_factory):
    """A real chat model, at 4 bits."""
    source = checkpoints.from_hub("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors")
    return _built(tmp_path_factory, "llama_v2_cpu", source)


@pytest.fixture
def page():
    """A page in a real Chromium. A script error fails the test."""
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        pytest.skip("Chromium is not on the PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
        browser = playwright.chromium.launch(executable_path=program, args=quiet)
        opened, errors = browser.new_page(), []
        opened.on("pageerror", lambda error: errors.append(str(error)))
        yield opened
        browser.close()
    assert not errors
