"""Embedding models, beside sentence-transformers."""

import json
import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from olive_ext.errors import OliveExtError
from olive_ext.formats.memory import EMBEDDING_BATCH
from olive_ext.hardware.devices import Device
from olive_ext.hardware.machine import Supply
from olive_ext.runtime import Model
from olive_ext.runtime.embedder import Embedder, batches_of
from olive_ext.runtime.folder import read_folder
from support import checkpoints, embeddings
from support.embeddings import BUILD, CASES, LIMIT, TEXTS, dense, distance, reference, write
from support.workflows import QUANTIZE, build, command, python, run

EXACT = 1e-4
PROMPTS = {"prompts": {"query": "The quick: ", "passage": "lazy dog "}, "default_prompt_name": "query"}


def vectors(folder, texts=TEXTS, **options):
    return Embedder(folder, threads=1).embed(texts, **options).vectors


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """One that leaves its prompts out of the pooling."""
    path = embeddings.make(tmp_path_factory.mktemp("bert"), "bert", {"include_prompt": False}).path
    write(path / "config_sentence_transformers.json", PROMPTS)
    return path


@pytest.fixture
def own(source):
    return checkpoints.Made(Path(shutil.copytree(source, "own")), None)


@pytest.fixture
def built(source):
    return run("embeddings", source)


@pytest.mark.parametrize("case", CASES)
def test_every_family_gives_sentence_transformers_vectors(case):
    path = embeddings.make("source", **CASES[case]).path
    expected = reference(path)
    expected[0].auto_model.set_attn_implementation("eager")  # the others ignore a soft cap
    expected = expected.encode(TEXTS)
    assert distance(vectors(run("embeddings", path)), expected) < EXACT
    assert distance(vectors(run("embeddings_cuda", path, "cuda")), expected) < 0.02


@pytest.mark.slow
def test_another_family_goes_through_the_exporter():
    path = embeddings.make("source", "electra", embedding_size=32, num_hidden_layers=1).path
    assert distance(vectors(run("embeddings", path)), reference(path).encode(TEXTS)) < EXACT


def test_a_real_model():
    path = checkpoints.from_hub("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors")
    texts = [*TEXTS, "Café [SEP] 😀", "def f(x):\n    return x"]
    assert distance(vectors(run("embeddings", path), texts), reference(path).encode(texts)) < EXACT


def test_prompts_and_shorter_vectors(source, built):
    expected, embedder = reference(source), Embedder(built, threads=1)
    for options in ({}, {"prompt_name": "passage"}, {"prompt": "fox jumps "}, {"prompt": ""}):
        assert distance(embedder.embed(TEXTS, **options).vectors, expected.encode(TEXTS, **options)) < EXACT
    short = expected.encode(TEXTS, prompt_name="passage", truncate_dim=10, normalize_embeddings=True)
    assert distance(embedder.embed(TEXTS, prompt_name="document", dimensions=10).vectors, short) < EXACT


def test_the_models_own_settings_in_the_newest_layout(own):
    own.edit_config("tokenizer_config.json", truncation_side="left")
    own.edit_config("config_sentence_transformers.json", truncate_dim=20)
    write(own.path / "sentence_bert_config.json", {"max_seq_length": 9})
    reference(own.path).save("saved", create_model_card=False)
    checkpoints.Made(Path("saved"), None).edit_config("sentence_bert_config.json", do_lower_case=True)
    assert distance(vectors(run("embeddings", "saved")), reference("saved").encode(TEXTS)) < EXACT


def test_a_plain_encoder_gets_mean_pooling(own):
    (own.path / "modules.json").unlink()
    for name in ("config_sentence_transformers.json", "sentence_bert_config.json"):
        (own.path / name).unlink()
    assert distance(vectors(run("embeddings", own.path)), reference(own.path).encode(TEXTS)) < EXACT


def test_long_texts_are_counted_and_cut_or_refused(source, built):
    embedder, tokenizer = Embedder(built, threads=1), reference(source).tokenizer
    found = embedder.embed([*TEXTS, "fox " * 1_000_000], prompt="")
    ids = tokenizer(TEXTS, truncation=True)["input_ids"]
    assert found.token_counts == [*map(len, ids), LIMIT] and found.truncated == [len(TEXTS) - 1, len(TEXTS)]
    assert distance(embedder.embed(ids).vectors, found.vectors[:-1]) < EXACT
    with pytest.raises(OliveExtError, match=f"Text {len(TEXTS)} has more than the {LIMIT} tokens"):
        embedder.embed(TEXTS, truncate=False)
    assert Embedder(build(source, BUILD | {"max_seq_length": 5})).embed(TEXTS[-1]).token_counts == [5]


def test_a_text_is_refused_if_the_memory_cannot_hold_it(monkeypatch):
    made = embeddings.make("source", "bert", max_position_embeddings=4096)
    write(made.path / "sentence_bert_config.json", {"max_seq_length": 4096})
    folder = run("embeddings", made.path)
    monkeypatch.setattr(Device, "supply", lambda _: Supply(200 << 20, "the RAM"))
    assert len(vectors(folder)) == len(TEXTS)
    with pytest.raises(OliveExtError, match="Text 2 has 4096 tokens"):
        vectors(folder, ["a", [3] * 4096])


@pytest.mark.parametrize("seed", range(20))
def test_batches_hold_every_text_once_within_their_limits(seed):
    generator = random.Random(seed)
    lengths = [int(2000 ** generator.random()) - 1 for _ in range(generator.randrange(300))]
    batches = list(batches_of(lengths, most_padding=seed))
    assert sorted(index for batch in batches for index in batch) == list(range(len(lengths)))
    for sizes in ([lengths[index] for index in batch] for batch in batches):
        assert len(sizes) == 1 or len(sizes) * max(sizes) <= min(EMBEDDING_BATCH, sum(sizes) + seed)


def test_calls_take_turns_and_can_be_cancelled(built, monkeypatch):
    monkeypatch.setattr("olive_ext.runtime.embedder._SORTED_TOKENS", 200)
    embedder, cancelled = Embedder(built, threads=1), threading.Event()
    expected = embedder.embed(TEXTS)
    several = embedder.embed(TEXTS * 20)
    assert distance(several.vectors, np.tile(expected.vectors, (20, 1))) < EXACT and len(several.truncated) == 20
    assert several.truncated[-1] == 20 * len(TEXTS) - 1
    with ThreadPoolExecutor(1) as pool:
        long = pool.submit(embedder.embed, TEXTS * 100_000, cancelled=cancelled)
        assert distance(embedder.embed(TEXTS).vectors, expected.vectors) < EXACT and not long.done()
        cancelled.set()
        assert "cancelled" in str(long.exception())


def test_bad_calls(built, exact):
    embedder = Embedder(built, threads=1)
    for texts, options, message in [
        ([], {}, "no text"),
        ([1, 2], {}, "lists of token ids"),
        ([b"text"], {}, "lists of token ids"),
        ([[320]], {}, "no token 320"),
        ("\ud800", {}, "not valid Unicode"),
        ("a", {"dimensions": 65}, "1 to 64"),
        ("a", {"prompt_name": "qeury"}, "Did you mean 'query'"),
        ("a", {"prompt_name": "query", "prompt": "b"}, "either"),
    ]:
        with pytest.raises(OliveExtError, match=message):
            embedder.embed(texts, **options)
    assert read_folder(built, embeds=None).spec.embedding and not read_folder(exact, embeds=None).spec.embedding
    with pytest.raises(OliveExtError, match="no folder 'nowhere'"):
        read_folder("nowhere", embeds=None)
    with pytest.raises(OliveExtError, match="holds no embedding model"):
        Embedder(exact)
    with pytest.raises(OliveExtError, match="olive-ext embed"):
        Model(built)


_TRANSFORMER = {"path": "", "type": "sentence_transformers.models.Transformer"}


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("modules.json", [_TRANSFORMER, {"path": "1_Pooling", "type": "mine.Pooling"}], "mine.Pooling"),
        ("modules.json", [_TRANSFORMER, {"path": "..", "type": "sentence_transformers.Pooling"}], "outside"),
        ("modules.json", [_TRANSFORMER, {"path": "gone", "type": "sentence_transformers.Pooling"}], "is missing"),
        ("modules.json", [3], "not a list of modules"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "'median' for 'pooling_mode'"),
        ("sentence_bert_config.json", {"modality_config": {"message": {}}}, "modality_config"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "SparseEncoder"),
        ("config_sentence_transformers.json", {"default_prompt_name": "other"}, "'prompts' lacks"),
        ("config.json", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("config.json", {"auto_map": {"AutoModel": "mine.Model"}}, "never run"),
        ("config.json", {"num_hidden_layers": 1}, "will not drop"),
        ("config.json", {"model_type": "t5", "is_encoder_decoder": True}, "encoder-decoder"),
    ],
)
def test_what_cannot_be_honoured_is_refused(own, name, changes, message):
    own.edit_config(name, **changes) if isinstance(changes, dict) else write(own.path / name, changes)
    with pytest.raises(OliveExtError, match=message):
        run("embeddings", own.path)


def test_other_refusals(source, llama):
    with pytest.raises(OliveExtError, match="generates text"):
        run("embeddings", llama.path)
    with pytest.raises(OliveExtError, match=f"the model has {LIMIT + 2} at most"):
        build(source, BUILD | {"max_seq_length": 1000})
    with pytest.raises(OliveExtError, match=r"the config calls for \[8, 64\]"):
        run("embeddings", embeddings.make("narrow", "bert", layers=[dense(32, 8)]).path)


def test_it_can_be_quantized(source, built):
    assert distance(vectors(build(source, BUILD, QUANTIZE | {"bits": 8}, output="small")), vectors(built)) < 0.05


def test_the_commands_need_no_torch(source):
    Path("texts.txt").write_bytes("\ufeff模型\r\n\r\nfox\r\n".encode())
    printed = python(
        "import sys; from olive_ext.cli.main import app; from olive_ext.workflow import config, file, run\n"
        "document = file.read_workflow(file.find_workflow('embeddings'))\n"
        f"run.run_streaming(config.load_workflow(document, 'test', config.Overrides({str(source)!r}, 'out')))\n"
        "app(['embed', 'out', '--file', 'texts.txt', '-o', 'found.npy'], standalone_mode=False)\n"
        "print({'torch', 'transformers', 'olive'} & set(sys.modules))"
    )
    assert printed.endswith("set()\n") and distance(np.load("found.npy"), vectors("out", ["模型", "", "fox"])) < EXACT
    done = command("olive-ext", "embed", "out", "--text", "fox", "--text", TEXTS[-1], "--prompt-name", "passage")
    found = np.array(list(map(json.loads, done.stdout.splitlines())))
    assert distance(found, vectors("out", ["fox", TEXTS[-1]], prompt_name="passage")) < EXACT
    assert "were cut: 2." in done.stderr
