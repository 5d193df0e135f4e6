"""Embedding models on the real DirectML, CUDA or WebGPU, whichever is here, beside float32 on the CPU."""

import json
import os
import re
from pathlib import Path

import onnxruntime
import pytest

from olive_ext.hardware.devices import CannotStart, Device, located
from olive_ext.providers.table import CUDA, DIRECTML, WEBGPU
from olive_ext.runtime.embedder import Embedder
from support import embeddings
from support.embeddings import CASES, TEXTS, distance
from support.workflows import run


@pytest.fixture(scope="module")
def provider():
    for candidate in (DIRECTML, CUDA, WEBGPU):
        if os.environ.get(f"OLIVE_EXT_TEST_{candidate.extra.upper()}"):
            return candidate
    for candidate in (DIRECTML, CUDA, WEBGPU):
        try:
            return located(Device(candidate)).provider
        except CannotStart:
            continue
    pytest.skip("needs a GPU")


class Profiled(onnxruntime.SessionOptions):
    def __init__(self):
        super().__init__()
        self.enable_profiling = True


@pytest.mark.parametrize("case", CASES)
def test_every_family(provider, case, monkeypatch):
    path = embeddings.make("source", **CASES[case]).path
    expected = Embedder(run("embeddings", path), threads=1).embed(TEXTS).vectors
    folder = run(f"embeddings_{provider.kind}", path, "gpu")
    monkeypatch.setattr(onnxruntime, "SessionOptions", Profiled)
    on_gpu = Embedder(folder)
    assert distance(on_gpu.embed(TEXTS).vectors, expected) < 0.02
    events = [event.get("args", {}) for event in json.loads(Path(on_gpu._session.end_profiling()).read_bytes())]
    heavy = [event for event in events if re.search("MatMul|Attention|Norm|Softmax|Gelu", event.get("op_name", ""))]
    assert {event["provider"] for event in heavy if "provider" in event} == {provider.name}
