"""The terminal chat, at a real pseudo-terminal."""

import io
import os
import select
import subprocess
import sys
import time

import pytest

from olive_ext.cli.commands.chat import piped_messages
from support.servers import HEED_CTRL_C, kill_tree, until
from support.workflows import command_line

CTRL_C, CTRL_D, UP = "\x03", "\x04", "\x1b[A"
# The real command, with a model that repeats the message, and takes its time if told to.
PARROT = """
import time
from olive_ext.cli import main
from olive_ext.cli.commands import chat

def answer(_, text):
    print(f"got {text!r}", flush=True)
    while text == "wait":
        time.sleep(0.01)

chat._answer = answer
main.main()
"""


class Terminal:
    def __init__(self, line):
        self.screen, (self._ours, theirs) = "", pytest.importorskip("pty").openpty()
        environment = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
        self.process = subprocess.Popen(
            line, stdin=theirs, stdout=theirs, stderr=theirs, env=environment, preexec_fn=HEED_CTRL_C
        )
        self._theirs = theirs

    def type(self, keys, then=""):
        """Waits until the screen shows `then`, and gives what came before it."""

        def shown():
            while select.select([self._ours], [], [], 0)[0]:
                self.screen += os.read(self._ours, 1 << 16).decode(errors="replace")
            return then in self.screen

        with open(self._ours, "wb", closefd=False) as keyboard:
            keyboard.write(keys.encode())
        until(shown, 30)
        before, _, self.screen = self.screen.partition(then) if then else ("", "", self.screen)
        return before

    def ask(self, keys, then):
        self.type("", ">")
        return self.type(keys, then)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        kill_tree(self.process)
        os.close(self._ours)
        os.close(self._theirs)


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_keys_and_pastes(exact):
    with Terminal([sys.executable, "-c", PARROT, "chat", exact, "--threads", "1"]) as terminal:
        terminal.ask("\x1b[200~  one\rtwo\r\x1b[201~three\r", r"got '  one\ntwo\nthree'")
        terminal.ask("not\r\nmarked\ras a paste\r", r"got 'not\nmarked\nas a paste'")
        terminal.ask("half", "half")
        assert "got" not in terminal.type(CTRL_C, "\n")
        terminal.ask(UP, "half")
        terminal.type(" more\\\r", "\n")
        terminal.type("lines\r", r"got 'half more\nlines'")
        terminal.ask(CTRL_C, "Ctrl-D leaves")
        assert "got" not in terminal.ask("/help\r", "starts afresh") + terminal.ask("/hlep\r", "Did you mean '/help'")
        terminal.ask("/usr/bin?\r", "got '/usr/bin?'")

        terminal.ask("wait\r", "got 'wait'")
        terminal.type("x" * 5000 + " 模型")
        time.sleep(0.1)
        assert "x" not in terminal.type(CTRL_C, "Stopped.")
        terminal.type("", "模型")
        terminal.type("\r", f"got '{'x' * 5000} 模型'")
        terminal.type("", ">")
        terminal.type(CTRL_D)
        assert terminal.process.wait(30) == 0


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_a_message_that_is_too_long_can_be_shortened(exact):
    line = command_line("olive-ext", "chat", exact, "--threads", 1, "--context", 64, "--max-tokens", 2)
    with Terminal(line) as terminal:
        terminal.ask("hi " + "z" * 100 + "\r", "Up brings your message back")
        terminal.ask(UP, "zzz")
        terminal.type("\x17\r", "[2 tokens")


def test_a_pipe_loses_no_continued_line(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("one\ntwo\\\nthree\nfour\\\n"))
    assert list(piped_messages()) == ["one", "two\nthree", "four\n"]
