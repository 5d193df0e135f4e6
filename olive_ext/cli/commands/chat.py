"""Holds a conversation in the terminal."""

import sys
from contextlib import closing, suppress

from olive_ext.cli.options import (
    BadWords,
    Built,
    Context,
    DeviceId,
    Devices,
    MaxTokens,
    ProviderName,
    Repetition,
    Seed,
    StopWords,
    System,
    Temperature,
    Threads,
    TopK,
    TopP,
    placing_of,
    sampling_of,
)
from olive_ext.common.console import remark
from olive_ext.errors import OliveExtError


def hold_chat(location: str, system: str | None, placing: dict, sampling: dict) -> None:
    from olive_ext.cli.answers import announce, figures_of, print_stream, speak_unicode
    from olive_ext.runtime.model import Chat, Model, TooLong
    from olive_ext.runtime.options import make_options

    speak_unicode()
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
                    print_stream(answer)
            except (KeyboardInterrupt, TooLong) as error:
                if not typed:
                    raise
                remark(f"[{str(error) or 'stopped'}]")
                continue
            assert chat.last is not None
            remark(figures_of(chat.last) + (" The oldest turns no longer fit." if chat.forgotten > forgotten else ""))


def chat(
    folder: Built,
    system: System = None,
    context: Context = None,
    max_tokens: MaxTokens = None,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    repetition_penalty: Repetition = None,
    seed: Seed = None,
    stop_words: StopWords = None,
    bad_words: BadWords = None,
    provider: ProviderName = None,
    device_id: DeviceId = None,
    devices: Devices = None,
    threads: Threads = None,
) -> None:
    """Hold a conversation in the terminal.

    Example: olive-ext chat out --temperature 0.7
    """
    hold_chat(folder, system, placing_of(locals()) | {"context": context}, sampling_of(locals()))
