"""Quantized models against references that a wrong scale or zero point cannot match."""

import numpy as np
import pytest
import torch

from olive_ext.transforms.source import source_at
from olive_ext.workflow.cache import Cache
from olive_ext.workflow.evaluation import evaluate
from support import checkpoints
from support.decoding import logit_error
from support.workflows import CONVERT, HALF, OPTIMIZE, QUANTIZE, build, run

BLOCK = 32


def on_a_grid(shape, bits, rng):
    """A matrix that is its own dequantized form: every block has its own scale and zero point, and uses all codes."""
    blocks, top = (shape[0], shape[1] // BLOCK, 1), 2**bits - 1
    codes = rng.integers(0, top + 1, (*blocks[:2], BLOCK))
    codes[..., :2] = 0, top
    scales = rng.uniform(0.4, 1.6, blocks) * 3 / top / shape[1] ** 0.5
    weights = (rng.permuted(codes, axis=2) - rng.integers(top // 3, top - top // 3, blocks)) * scales
    return torch.from_numpy(weights.reshape(shape).astype(np.float32))


@pytest.mark.parametrize(
    ("provider", "optimize", "limit"), [("CPU", OPTIMIZE, 1e-4), ("Dml", OPTIMIZE, 1e-4), ("Dml", HALF, 1e-2)]
)
@pytest.mark.parametrize(("bits", "tied"), [(4, False), (4, True), (8, True)])
def test_a_model_equals_transformers_on_the_same_weights_dequantized(provider, optimize, limit, bits, tied):
    made, rng = checkpoints.make("source", "llama", tie_word_embeddings=tied), np.random.default_rng(bits)
    made.edit_tensors(lambda t: t.update({k: on_a_grid(v.shape, bits, rng) for k, v in t.items() if v.ndim == 2}))
    options = {"bits": bits, "head_bits": bits, "embedding_bits": bits, "block_size": BLOCK, "accuracy_level": 0}
    folder = build(made.path, CONVERT, optimize, QUANTIZE | options | {"balance_columns": False}, provider=provider)
    assert logit_error(folder, made.reload().model) < limit


@pytest.mark.parametrize(("workflow", "ceiling"), [("llama_v2_cpu", 0.13), ("llama_v2_dml", 0.095)])
@pytest.mark.slow
def test_the_kl_of_a_real_model(workflow, ceiling, tmp_path):
    source = checkpoints.from_hub("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors")
    models = (source_at(str(path), prefer_checkpoint=True) for path in (run(workflow, source), source))
    assert evaluate(*models, None, 1024, Cache(tmp_path / "cache")).figures["kl"].value < ceiling
