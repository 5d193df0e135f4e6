"""Embedding models on the real DirectML or WebGPU, whichever is here, beside float32 on the CPU."""

import os

import pytest

from olive_ext.hardware.devices import CannotStart, Device, located
from olive_ext.providers.table import DIRECTML, WEBGPU
from olive_ext.runtime.embedder import Embedder
from support import embeddings
from support.embeddings import CASES, TEXTS, distance
from support.workflows import run


@pytest.fixture(scope="module")
def provider():
    if os.environ.get("OLIVE_EXT_TEST_DIRECTML"):
        return DIRECTML
    if os.environ.get("OLIVE_EXT_TEST_WEBGPU"):
        return WEBGPU
    for candidate in (DIRECTML, WEBGPU):
        try:
            return located(Device(candidate)).provider
        except CannotStart:
            continue
    pytest.skip("needs DirectML or WebGPU")


@pytest.mark.parametrize("case", CASES)
def test_every_family(provider, case):
    path = embeddings.make("source", **CASES[case]).path
    on_gpu = Embedder(run(f"embeddings_{provider.kind}", path, "gpu"))
    assert on_gpu.place.startswith(provider.title)
    expected = Embedder(run("embeddings", path), threads=1).embed(TEXTS).vectors
    assert distance(on_gpu.embed(TEXTS).vectors, expected) < 0.02
