"""Prints answers as they come. Only the answer goes to standard output."""

import io
import sys
from collections.abc import Iterable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from olive_ext.cli.prompts import read_prefix
from olive_ext.cli.tables import print_json
from olive_ext.common.console import remark
from olive_ext.errors import OliveExtError
from olive_ext.runtime.folder import read_folder
from olive_ext.runtime.generation import Generation
from olive_ext.runtime.model import DEFAULT_MAX_TOKENS, Chat, Model, TooLong, encode_prompt, require_room
from olive_ext.runtime.options import make_options
from olive_ext.runtime.tokenizer import Tokenizer


def announce(model: Model) -> None:
    for fault in model.passed_over:
        remark(fault)
    remark(f"Running {model.folder.path} on {model.place}.")
    if model.folder.built_for in ("cuda", "dml") and all(device.kind == "cpu" for device in model.devices):
        remark("It was built for a GPU. On the CPU, a build by llama_v2_cpu is many times faster.")


def _speak_unicode() -> None:
    """A pipe on Windows would get a code page that lacks most of what a model can write."""
    for stream, encoding in ((sys.stdout, "utf-8"), (sys.stdin, "utf-8-sig")):
        if isinstance(stream, io.TextIOWrapper) and not stream.isatty():
            with suppress(io.UnsupportedOperation):  # it has been read from already
                stream.reconfigure(encoding=encoding)


def _stream(pieces: Iterable[str]) -> None:
    try:
        for piece in pieces:
            print(piece, end="", flush=True)
    finally:
        print(flush=True)


def _figures(generation: Generation) -> str:
    speed, reused = generation.tokens_per_second, generation.reused_tokens
    return (
        f"[{len(generation.tokens)} tokens{f' at {speed:.1f} a second' if speed else ''}; "
        f"the first after {generation.first_token_seconds:.2f} s, from a prompt of {generation.prompt_tokens}"
        f"{f' with {reused} cached' if reused else ''}"
        f"{'; stopped at the token limit' if generation.finish_reason == 'length' else ''}]"
    )


def show_generation(
    location: str, prompt: Any, prefix_file: Path | None, placing: dict, sampling: dict, *, raw: bool, as_json: bool
) -> None:
    _speak_unicode()
    folder, options = read_folder(location), make_options(**sampling)
    tokenizer, prefix = Tokenizer(folder.path), read_prefix(prefix_file) if prefix_file else None
    length = len(encode_prompt(prompt, tokenizer, folder.context, raw=raw)[0])
    length += 0 if prefix is None else prefix.size // folder.width
    require_room(length, options.max_tokens, folder.context)
    context = min(length + (options.max_tokens or DEFAULT_MAX_TOKENS), folder.context)
    model = Model(folder, context=context, tokenizer=tokenizer, **placing)
    announce(model)
    generation = model.stream(prompt, raw=raw, prefix=prefix, **sampling)
    if not as_json:
        _stream(generation)
        return remark(_figures(generation))
    names = "text", "tokens", "finish_reason", "prompt_tokens", "first_token_seconds", "tokens_per_second"
    generation.wait()
    print_json({"format": 1, "device": model.place, **{name: getattr(generation, name) for name in names}})


def hold_chat(location: str, system: str | None, placing: dict, sampling: dict) -> None:
    _speak_unicode()
    make_options(**sampling)
    model, typed = Model(location, **placing), sys.stdin.isatty()
    chat = Chat(model, system, **sampling)
    announce(model)
    if typed:
        with suppress(ImportError):
            import readline  # noqa: F401  (it gives input() a history and the arrow keys)
        remark("/clear starts afresh, /exit leaves, Ctrl-C stops an answer, and a \\ at the end continues a line.")
    while True:
        try:
            text = input("> " if typed else "")
            while text.endswith("\\"):
                text = text[:-1] + "\n" + input("  " if typed else "")
        except EOFError:
            return
        except UnicodeDecodeError:
            raise OliveExtError("Standard input is not UTF-8 text.") from None
        text, forgotten = text.strip(), chat.forgotten
        if text in ("/exit", "/quit"):
            return
        if text == "/clear":
            chat.turns.clear()
        elif text:
            try:
                with closing(chat.send(text)) as answer:
                    _stream(answer)
            except (KeyboardInterrupt, TooLong) as error:
                if not typed:
                    raise
                remark(f"[{str(error) or 'stopped'}]")
                continue
            assert chat.last is not None
            remark(_figures(chat.last) + (" The oldest turns no longer fit." if chat.forgotten > forgotten else ""))
