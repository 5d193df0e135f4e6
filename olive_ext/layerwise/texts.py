"""Texts for calibrating and for measuring, as windows of tokens. The shipped texts share no passage."""

import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from olive_ext.errors import OliveExtError
from olive_ext.formats.tokenizer import load_tokenizer

WINDOW = 512
CALIBRATION_TEXT, EVALUATION_TEXT, PROBE_TEXT = (
    Path(__file__).with_name(f"{name}.txt") for name in ("calibration", "evaluation", "probe")
)
_LETTERS_PER_TOKEN = 12
"""More than any text has, so that this many letters for each wanted token are enough to read."""
_MAX_LINE = 1 << 24
_NOISE = 0.15
_PASSAGE_WORDS = 24


def _record_text(line: str, place: str) -> str:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise OliveExtError(f"{place} is not a line of JSON: {error}.") from None
    if isinstance(record, dict) and isinstance(record.get("messages"), list):
        turns = record["messages"]
        if not all(isinstance(t, dict) and all(isinstance(t.get(k), str) for k in ("role", "content")) for t in turns):
            raise OliveExtError(f"{place} has a message without a 'role' and a 'content' of text.")
        record = "\n".join(f"{turn['role'].strip().title()}: {turn['content']}" for turn in turns)
    elif isinstance(record, dict):
        record = record.get("text")
    if not isinstance(record, str):
        raise OliveExtError(f"{place} must be a string, or an object with a 'text' or a list of 'messages'.")
    return record + "\n\n"


def read_text(path: Path, tokens: int) -> str:
    """Enough of a text file, or of a .jsonl file's records, for that many tokens."""
    if not path.is_file():
        raise OliveExtError(f"There is no text file '{path}'.")
    wanted = most = max(tokens, WINDOW) * _LETTERS_PER_TOKEN
    with path.open("rb") as raw:
        file = io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)))
        try:
            if path.suffix.lower() not in (".jsonl", ".ndjson"):
                return file.read(wanted)
            records, number = [], 0
            while wanted > 0 and (line := file.readline(_MAX_LINE)):
                number += 1
                if line.strip():
                    records.append(_record_text(line, f"Line {number} of {path}"))
                    wanted -= len(records[-1])
            return "".join(records)[:most]
        except UnicodeDecodeError:
            raise OliveExtError(f"{path} is not Unicode text. Save it as UTF-8.") from None


def passages(text: str) -> Iterator[str]:
    """Digests of one in sixteen of the text's runs of words, chosen by content, so two texts agree on shared ones."""
    words = re.findall(r"\w+", text.lower())
    runs = (" ".join(words[start : start + _PASSAGE_WORDS]) for start in range(len(words) - _PASSAGE_WORDS + 1))
    return (digest[1:11] for run in runs if (digest := xxhash.xxh3_64_hexdigest(run.encode()))[0] == "0")


def frequent_tokens(vocabulary: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """A vocabulary lists frequent tokens first, so this favours them much as a text would."""
    return (vocabulary ** rng.uniform(0.55, 1, count)).astype(np.int64)


class Sample(NamedTuple):
    windows: np.ndarray
    text: str
    """The part of the text that is in them."""
    own_tokens: int
    """How many of their tokens are not repeats."""


class Encoder:
    def __init__(self, tokenizer_file: Path, context: int) -> None:
        self._tokenizer = load_tokenizer(tokenizer_file.read_bytes(), "The model's tokenizer.json")
        self.length = min(WINDOW, context)

    def opening(self, text: str, tokens: int, name: str) -> tuple[np.ndarray, str]:
        """The first tokens, from the model's start token on, and their text."""
        encoded = self._tokenizer.encode(text)
        ids = np.array(encoded.ids[: min(tokens, self.length)], np.int64)
        if not ids.size:
            raise OliveExtError(f"{name} has no text.")
        return ids, text[: encoded.offsets[ids.size - 1][1]]

    def sample(self, text: str, tokens: int, name: str, *, vary: bool = False) -> Sample:
        """Up to `tokens` of the text as rows, each with the model's start token.

        With `vary`, a short text is repeated with its paragraphs shuffled and some of its tokens replaced.
        """
        encoded = self._tokenizer.encode(text, add_special_tokens=False)
        start = self._tokenizer.encode("", add_special_tokens=True).ids[:1]
        ids, body = np.array(encoded.ids, np.int64), self.length - len(start)
        count, rng = max(tokens // self.length, 1), np.random.default_rng(0)
        while vary and ids.size < count * body:
            shuffled = "\n\n".join(rng.permutation(text.split("\n\n")))
            copy = np.array(self._tokenizer.encode(shuffled, add_special_tokens=False).ids, np.int64)
            vocabulary = self._tokenizer.get_vocab_size(with_added_tokens=False)
            others = frequent_tokens(vocabulary, copy.size, rng)
            ids = np.append(ids, np.where(rng.random(copy.size) < _NOISE, others, copy))
        count = min(count, ids.size // body)
        if not count:
            raise OliveExtError(f"{name} has {ids.size} tokens, and at least {body} are needed.")
        rows = np.hstack([np.tile(np.array(start, np.int64), (count, 1)), ids[: count * body].reshape(count, body)])
        own = min(count * body, len(encoded.ids))
        return Sample(rows, text[: encoded.offsets[own - 1][1]], own)
