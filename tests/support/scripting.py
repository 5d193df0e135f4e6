"""A tiny model with a chat template of the test's choosing, which says what the test wants it to."""

import re
from dataclasses import replace

import numpy as np
import tokenizers

from olive_ext.formats.manifest import Manifest
from olive_ext.runtime import Model
from olive_ext.runtime.folder import TEMPLATE, read_folder
from olive_ext.runtime.tokenizer import Tokenizer

WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 40},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
    },
    "required": ["city"],
}
TOOLS = [
    {"type": "function", "function": {"name": "get-weather", "description": "The forecast.", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "now"}},
]
MARKERS = re.compile(
    r"<\|?/?(?:tool_call\w*|tool_response|think|channel|message|constrain|start|end|call|function_calls|\")\|?>"
    r"|\[(?:TOOL_CALLS|ARGS|CALL_ID|/?THINK)\]"
)


def with_template(built, home, template, specials):
    inner = tokenizers.Tokenizer.from_file(str(built / "tokenizer.json"))
    inner.add_special_tokens(sorted(set(specials)))
    inner.save(str(home / "tokenizer.json"))
    folder = read_folder(built)
    other = replace(folder, path=home, manifest=Manifest(home), texts=folder.texts | {TEMPLATE: template.encode()})
    return Model(folder, tokenizer=Tokenizer(other), threads=1)


def say(generation, text):
    """Each token of the text, and then the end, is by far the likeliest. Returns the finished generation."""
    script = iter(generation.tokenizer.encode(text, plain=True))
    while not generation.finish_reason:
        logits = np.zeros(generation.tokenizer.size, np.float32)
        logits[next(script, generation.tokenizer.end_id)] = 50
        generation.take(logits)
    return generation


def babble(generation, seed):
    """Random logits, with a liking for ending."""
    random, tokenizer = np.random.default_rng(seed), generation.tokenizer
    while not generation.finish_reason:
        logits = random.normal(size=tokenizer.size).astype(np.float32)
        logits[[*tokenizer.specials.values(), *tokenizer.encode('"', plain=True), *tokenizer.encode("}")[-1:]]] += 1.5
        generation.take(logits)
    return generation
