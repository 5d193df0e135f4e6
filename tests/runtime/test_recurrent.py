"""Hybrids, whose recurrent states cannot be cut back as a KV cache can."""

import numpy as np
import pytest
import torch

from olive_ext.runtime import Model
from support import checkpoints, decoding
from support.families import CASES, HYBRIDS
from support.providers import assert_batches_agree, assert_edits_are_right, logits
from support.workflows import CONVERT, OPTIMIZE, build, run


def made(case, **more):
    return checkpoints.make("source", CASES[case][0], **CASES[case][1] | {"max_position_embeddings": 640} | more)


@pytest.mark.parametrize("case", HYBRIDS)
@pytest.mark.parametrize("passes", [[CONVERT], [CONVERT, OPTIMIZE]], ids=["a growing cache", "in place"])
def test_logits_equal_transformers(case, passes):
    source = made(case)
    model, ids = Model(build(source.path, *passes), threads=1), np.random.default_rng(9).integers(3, 300, (1, 14))
    expected = source.model(torch.from_numpy(ids)).logits[0, 8:].detach().numpy()
    assert not model.folder.spec.rewindable and model.folder.spec.profile.recurrent
    assert decoding.error(logits(model, (20, 9))[6:], expected) < 1e-4


@pytest.mark.parametrize("case", ["qwen3.5", "lfm2"])
def test_an_edited_conversation_gets_the_answer_of_a_fresh_model(case):
    assert_edits_are_right(run("llama_v2_cpu_fp32", made(case).path), "cpu", 1e-4)


@pytest.mark.parametrize("case", ["qwen3.5-moe", "lfm2", "granite-moe", "gpt-oss", "gemma4"])
def test_an_answer_is_the_same_in_any_batch(case):
    assert_batches_agree(run("llama_v2_cpu", made(case).path), "cpu")
