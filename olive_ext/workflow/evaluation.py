"""Measures a built model against its checkpoint. The checkpoint's predictions are computed once, and cached."""

import json
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx_ir as ir

from olive_ext.checkpoints.repository import files_used
from olive_ext.common.files import locked
from olive_ext.errors import OliveExtError
from olive_ext.formats.spec import STAGES
from olive_ext.graph.genai import recorded_decoder
from olive_ext.hardware.machine import cores
from olive_ext.layerwise import quality, texts
from olive_ext.layerwise.calibration import CALIBRATED_ON
from olive_ext.layerwise.stages import rejoined
from olive_ext.providers.table import CPU
from olive_ext.transforms.base import SINGLE, Context, LazyModel
from olive_ext.transforms.conversion import StreamingOnnxConversion
from olive_ext.transforms.optimization import StreamingOrtTransformersOptimization
from olive_ext.transforms.source import Opened, Source
from olive_ext.weights.compare import Comparer
from olive_ext.workflow.cache import Cache, code_digest, digest_of, empty

DEFAULT_TOKENS = 8 * texts.WINDOW


@dataclass(frozen=True)
class Evaluation:
    figures: dict[str, quality.Estimate]
    scored_tokens: int
    text_digest: str


def _fetched(source: Source) -> Opened:
    comparer = Comparer(thorough=False)
    opened = source.open(comparer)
    for repository in opened.repositories:
        repository.fetch()
    return source.open(Comparer(thorough=True)) if comparer.guessed else opened


def _draft(opened: Opened) -> LazyModel:
    """A checkpoint is run as its float32 graph, which the tests hold to transformers."""
    if isinstance(opened.model, LazyModel):
        return opened.model
    context = Context(CPU, Comparer(thorough=True))
    lazy_model = StreamingOnnxConversion().apply(opened.model, context)
    return StreamingOrtTransformersOptimization().apply(lazy_model, context) if opened.model.has_builder else lazy_model


def _graph(lazy_model: LazyModel) -> ir.Model:
    if STAGES in lazy_model.companions:
        return rejoined(list(lazy_model.graphs.values()))
    return lazy_model.graphs.get(SINGLE) or next(iter(lazy_model.graphs.values()))


def _expected(reference: Source, windows: np.ndarray, cache: Cache, held: ExitStack) -> Iterator[np.ndarray]:
    opened = _fetched(reference)
    inputs = [(blob.name, blob.stamp) for blob in files_used(opened.repositories)]
    key = digest_of(code_digest(), inputs, windows.tolist())
    folder, names = cache.folder_for(key), [f"{index}.npy" for index in range(len(windows))]
    held.enter_context(locked(folder))
    if cache.recall(folder, key) is None:
        empty(folder)
        with TemporaryDirectory(dir=folder) as scratch:
            found = quality.predictions(
                _graph(_draft(opened)), windows, Path(scratch), cores(), "Running the reference"
            )
            for values, name in zip(found, names, strict=True):
                np.save(folder / name, values)
        cache.remember(folder, key, names, f"{reference.location}: predictions", {})
    return (np.load(folder / name) for name in names)


def evaluate(model: Source, reference: Source | None, text: Path | None, tokens: int, cache: Cache) -> Evaluation:
    lazy_model, text = _draft(_fetched(model)), text or texts.EVALUATION_TEXT
    graph = _graph(lazy_model)
    if "tokenizer.json" not in lazy_model.companions:
        raise OliveExtError(f"{model.location} has no tokenizer.json beside the model, so no text can be given to it.")
    with ExitStack() as held:
        scratch = held.enter_context(cache.workspace(f"{digest_of(model.to_json())}-work", resume=False))
        lazy_model.companions["tokenizer.json"].write(scratch / "tokenizer.json")
        context = (recorded_decoder(graph) or {}).get("context_length") or lazy_model.attributes.get("n_positions")
        encoder = texts.Encoder(scratch / "tokenizer.json", context or texts.WINDOW)
        windows, used, _ = encoder.sample(texts.read_text(text, tokens), tokens, str(text))
        del encoder
        if set(json.loads(graph.metadata_props.get(CALIBRATED_ON, "[]"))) & set(texts.passages(used)):
            raise OliveExtError(
                f"The model was calibrated on passages of {text}, which would flatter it. Use another text."
            )
        expected = _expected(reference, windows, cache, held) if reference else None
        found = quality.predictions(graph, windows, scratch, cores(), "Running the model")
        figures = quality.score(found, expected, windows)
    return Evaluation(
        figures, len(windows) * (windows.shape[1] - windows.shape[1] // 2 - 1), digest_of(windows.tolist())
    )
