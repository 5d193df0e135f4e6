"""Holds a conversation in the terminal."""

import re
import sys
from collections.abc import Iterator
from contextlib import closing, nullcontext
from typing import TYPE_CHECKING

from olive_ext.cli.answer_options import JsonSchema, MinP, TemplateArgs, Thinking, answer_options_of
from olive_ext.cli.options import (
    BadWords,
    Built,
    Context,
    DeviceId,
    Devices,
    Draft,
    MaxTokens,
    NoSpeculation,
    ProviderName,
    Repetition,
    Seed,
    StopWords,
    System,
    Temperature,
    Threads,
    TopK,
    TopP,
    decoding_of,
    placing_of,
    sampling_of,
)
from olive_ext.common.console import remark
from olive_ext.errors import OliveExtError, nearest

if TYPE_CHECKING:
    from olive_ext.cli.keyboard import Keyboard
    from olive_ext.runtime.model import Chat

_HELP = """/clear  starts afresh
/exit   leaves, as does Ctrl-D
/help   shows this
Enter sends a message. Alt-Enter, or a \\ before Enter, starts a new line, and a paste is one message.
Ctrl-C stops an answer or clears the line, and Up brings back what you typed."""
_COMMANDS = ("/clear", "/exit", "/quit", "/help", "/?")


def piped_messages() -> Iterator[str]:
    """One for each line, unless a backslash continues it."""
    started = ""
    try:
        for line in sys.stdin:
            if (line := line.rstrip("\n")).endswith("\\"):
                started += line[:-1] + "\n"
            else:
                yield started + line
                started = ""
    except UnicodeDecodeError:
        raise OliveExtError("Standard input is not UTF-8 text.") from None
    yield started


def _answer(chat: Chat, text: str) -> None:
    from olive_ext.cli.answers import figures_of, print_stream

    forgotten = chat.forgotten
    with closing(chat.parts(text)) as answer:
        print_stream(answer)
    assert chat.last is not None
    remark(figures_of(chat.last) + (" The oldest turns no longer fit." if chat.forgotten > forgotten else ""))


def _converse(chat: Chat, keyboard: Keyboard | None) -> None:
    """At a keyboard, a failure ends only the turn."""
    for text in keyboard.messages() if keyboard else piped_messages():
        word = text.strip()
        if word in ("/exit", "/quit"):
            return
        if word == "/clear":
            chat.turns.clear()
        elif word in _COMMANDS:
            remark(_HELP)
        elif keyboard and re.fullmatch(r"/[A-Za-z]+", word):
            remark(f"There is no command {word}.{nearest(word, _COMMANDS)} /help lists them.")
        elif word:
            try:
                with keyboard.typing_ahead() if keyboard else nullcontext():
                    _answer(chat, text.strip("\n").rstrip() if "\n" in word else word)
            except (KeyboardInterrupt, OliveExtError) as error:
                if not keyboard:
                    raise
                remark(f"[{str(error) or 'Stopped.'} Up brings your message back.]")


def hold_chat(location: str, system: str | None, placing: dict, sampling: dict) -> None:
    from olive_ext.cli.answers import announce, speak_unicode
    from olive_ext.runtime.model import Chat, Model
    from olive_ext.runtime.options import make_options

    speak_unicode()
    make_options(**sampling)
    keyboard = None
    if sys.stdin.isatty() and (sys.stdout.isatty() or sys.stderr.isatty()):
        from olive_ext.cli.keyboard import Keyboard

        keyboard = Keyboard()
    with keyboard.typing_ahead() if keyboard else nullcontext():
        model = Model(location, **placing)
        chat = Chat(model, system, **sampling)
        announce(model)
    if keyboard:
        remark("/help lists the commands and keys, and /exit leaves.")
    _converse(chat, keyboard)


def chat(
    folder: Built,
    system: System = None,
    context: Context = None,
    max_tokens: MaxTokens = None,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    min_p: MinP = None,
    repetition_penalty: Repetition = None,
    seed: Seed = None,
    stop_words: StopWords = None,
    bad_words: BadWords = None,
    thinking: Thinking = None,
    template_args: TemplateArgs = None,
    json_schema: JsonSchema = None,
    draft: Draft = None,
    no_speculation: NoSpeculation = False,
    provider: ProviderName = None,
    device_id: DeviceId = None,
    devices: Devices = None,
    threads: Threads = None,
) -> None:
    """Hold a conversation in the terminal.

    Example: olive-ext chat out --temperature 0.7
    """
    sampling = sampling_of(locals()) | answer_options_of(locals())
    hold_chat(folder, system, placing_of(locals()) | decoding_of(locals()) | {"context": context}, sampling)
