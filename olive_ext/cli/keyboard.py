"""The terminal chat's input, when it is typed."""

import _thread
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from threading import Event, Thread

from prompt_toolkit import PromptSession
from prompt_toolkit.input import create_input
from prompt_toolkit.input.typeahead import store_typeahead
from prompt_toolkit.key_binding import KeyBindings, KeyPress, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.output import create_output

from olive_ext.common.console import remark

_POLL_SECONDS = 0.02
_ENTER = (Keys.ControlM, Keys.ControlJ)


def _with_pasted_lines(keys: list[KeyPress]) -> list[KeyPress]:
    """Not every terminal marks a paste. An Enter that arrives together with further keys was not typed."""
    typed = [key for key in keys if key.key != Keys.CPRResponse]
    pasted = {id(key): after for key, after in pairwise(typed) if key.key in _ENTER}
    return [
        KeyPress(Keys.BracketedPaste, "\n") if id(key) in pasted else key
        for key in keys
        if not (key.data == "\r" and id(key) in pasted and pasted[id(key)].data == "\n")
    ]


def _bindings() -> KeyBindings:
    bindings = KeyBindings()

    @bindings.add("enter")
    def send(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if buffer.text.endswith("\\") and buffer.document.is_cursor_at_the_end:
            buffer.delete_before_cursor()
            buffer.insert_text("\n")
        else:
            buffer.validate_and_handle()

    @bindings.add("escape", "enter")
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    return bindings


class Keyboard:
    def __init__(self) -> None:
        self._input, self._output = create_input(), create_output(always_prefer_tty=True)
        read_keys = self._input.read_keys
        self._input.read_keys = lambda: _with_pasted_lines(read_keys())  # type: ignore[method-assign]
        self._session: PromptSession[str] = PromptSession(
            "> ",
            multiline=True,
            prompt_continuation="  ",
            key_bindings=_bindings(),
            input=self._input,
            output=self._output,
        )

    def messages(self) -> Iterator[str]:
        """Until Ctrl-D. Ctrl-C moves the line into the history."""
        while True:
            try:
                yield self._session.prompt()
            except KeyboardInterrupt:
                buffer = self._session.default_buffer
                buffer.append_to_history()
                if not buffer.text:
                    remark("/exit or Ctrl-D leaves.")
            except EOFError:
                return

    @contextmanager
    def typing_ahead(self) -> Iterator[None]:
        """Keeps what is typed for the next prompt. A terminal would echo it, limit it, and drop it at Ctrl-C."""
        done, stopped = Event(), Event()

        def listen() -> None:
            while not done.wait(_POLL_SECONDS):
                while keys := self._input.read_keys():
                    store_typeahead(self._input, [key for key in keys if key.key != Keys.ControlC])
                    if any(key.key == Keys.ControlC for key in keys) and not stopped.is_set():
                        stopped.set()
                        _thread.interrupt_main()

        listener = Thread(target=listen, daemon=True)
        with self._input.raw_mode():
            self._output.enable_bracketed_paste()
            self._output.flush()
            listener.start()
            try:
                yield
            finally:
                done.set()
                self._output.disable_bracketed_paste()
                self._output.flush()
                listener.join()
