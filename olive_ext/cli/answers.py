"""Prints answers as they come. Only the answer goes to standard output."""

import io
import json
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

from olive_ext.common.console import remark
from olive_ext.providers.table import CPU
from olive_ext.runtime.answer_parser import Piece
from olive_ext.runtime.generation import Generation
from olive_ext.runtime.model import Model

if TYPE_CHECKING:
    from olive_ext.runtime.embedder import Embedder


def announce(model: Model | Embedder) -> None:
    for fault in model.passed_over:
        remark(fault)
    remark(f"Running {model.folder.path} on {model.place}.")
    if (model.folder.spec.provider or CPU).is_gpu and all(device.provider is CPU for device in model.devices):
        workflow = "llama_v2_cpu" if isinstance(model, Model) else "embeddings"
        remark(f"It was built for a GPU. On the CPU, a build by {workflow} is many times faster.")


def speak_unicode() -> None:
    """A pipe on Windows would get a code page that lacks most of what a model can write."""
    for stream, encoding in ((sys.stdout, "utf-8"), (sys.stdin, "utf-8-sig")):
        if isinstance(stream, io.TextIOWrapper) and not stream.isatty():
            with suppress(io.UnsupportedOperation):  # it has been read from already
                stream.reconfigure(encoding=encoding)


def print_stream(pieces: Iterable[Piece]) -> None:
    """Reasoning goes to standard error, and each tool call is a line of JSON."""
    thinking = written = False
    try:
        for text, reasoning, calls in pieces:
            thinking |= bool(reasoning)
            print(reasoning, end="", file=sys.stderr, flush=True)
            if thinking and (text or calls):
                thinking = False
                remark("\n")
            written |= bool(text)
            for call in calls:
                text, written = text + "\n" * written + json.dumps(call._asdict(), ensure_ascii=False), True
            print(text, end="", flush=True)
    finally:
        print(flush=True)


def figures_of(generation: Generation) -> str:
    speed, reused = generation.tokens_per_second, generation.reused_tokens
    return (
        f"[{len(generation.tokens)} tokens{f' at {speed:.1f} a second' if speed else ''}"
        f"{f', {generation.accepted_tokens} of them from drafts' if generation.accepted_tokens else ''}; "
        f"the first after {generation.first_token_seconds:.2f} s, from a prompt of {generation.prompt_tokens}"
        f"{f' with {reused} cached' if reused else ''}"
        f"{'; stopped at the token limit' if generation.finish_reason == 'length' else ''}]"
    )
