"""What callers can hold of the server, and several models on one port."""

import contextlib
import json
import socket
import sys
from urllib.parse import urlsplit

import openai
import psutil
import pytest
import requests

from olive_ext.common.units import MIB
from olive_ext.errors import OliveExtError
from olive_ext.providers.table import CPU
from olive_ext.runtime import sessions
from olive_ext.runtime.folder import read_folder
from olive_ext.serve.sharing import load_together
from support.machines import pretend_memory
from support.servers import running, until

CHAT = "/v1/chat/completions"
ASK = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}
HURRIED = """
import sys
from olive_ext.cli.main import main
from olive_ext.serve import limits
limits.READ_SECONDS = limits.WRITE_SECONDS = 3
limits.PING_SECONDS = 0.001
sys.exit(main())
"""


@pytest.fixture(scope="module")
def server(quantized):
    line = [sys.executable, "-c", HURRIED, "serve", quantized, "--port", 0, "--threads", 1, "--max-batch", 2]
    with running(line, r"at (http://[^,]+),") as (process, found):
        assert requests.post(found[1] + CHAT, json=ASK).ok
        own = psutil.Process(process.pid)
        yield found[1], lambda: sum(one.memory_info().rss for one in (own, *own.children(recursive=True))), process.log


@pytest.fixture
def send(server):
    """Opens a connection, sends the start of a request, and leaves it open."""
    place = urlsplit(server[0])
    with contextlib.ExitStack() as stack:

        def opened(body, length=None, path=CHAT):
            connection = stack.enter_context(socket.create_connection((place.hostname, place.port), 30))
            head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length or len(body or '')}\r\n\r\n"
            with contextlib.suppress(ConnectionError):
                connection.sendall(b"POST / HT" if body is None else head.encode() + body)
            return connection

        yield opened


def test_bodies_that_never_end(server, send):
    url, memory, _ = server
    before, headless, slow = memory(), send(None), send(b"{", 99)
    for _ in range(60):
        send(b" " * (4 * MIB - 1), 4 * MIB)
    assert requests.post(url + CHAT, json=ASK).ok and memory() - before < 110 * MIB
    assert b" 408 " in slow.recv(99)
    with contextlib.suppress(ConnectionError):
        assert not headless.recv(99)
    until(lambda: requests.post(url + CHAT, data=json.dumps(ASK) + " " * 3 * MIB).ok, 20)


def test_the_longest_word_lists(server, send):
    url, memory, _ = server
    before = memory()
    for number in range(60):
        words = [f"{number} {index} ".ljust(256, "x") for index in range(256)]
        send(json.dumps(ASK | {"stop": words, "bad_words": words, "max_tokens": 600, "ignore_eos": True}).encode())
    until(lambda: "olive_ext_waiting_requests 5" in requests.get(f"{url}/metrics").text, 20)
    assert memory() - before < 60 * MIB


def test_a_caller_that_does_not_read_is_dropped(server, send):
    asked = {"messages": ASK["messages"], "n": 24, "max_tokens": 200, "ignore_eos": True, "top_logprobs": 20}
    connection = send(json.dumps(asked).encode())
    until(lambda: "generated=4800" in server[2].read_text(), 60)
    with contextlib.suppress(ConnectionError):
        assert not b"".join(iter(lambda: connection.recv(MIB), b"")).endswith(b"]}\r\n0\r\n\r\n")


def test_a_quiet_stream_shows_life(server):
    asked = {"messages": [{"role": "user", "content": "z" * 600}], "stream": True, "model": "model"}
    assert "\n\n: ping\n\n" in requests.post(server[0] + CHAT, json=asked).text
    client = openai.OpenAI(base_url=f"{server[0]}/v1", api_key="none")
    assert list(client.chat.completions.create(**asked))[-1].choices[0].finish_reason


def test_a_body_of_tiny_values_is_not_parsed(server):
    reply = requests.post(server[0] + CHAT, data='{"metadata": [' + "{}," * MIB + "{}]}")
    assert reply.status_code == 413 and "64.0 MiB" in reply.text


def test_models_are_counted_together_before_any_is_loaded(exact, quantized, monkeypatch):
    folders, names = [exact, quantized], ["a", "b"]
    needs = [read_folder(folder).spec.memory(CPU, 640).total for folder in folders]
    pretend_memory(monkeypatch, sum(needs) + 10 * MIB, "available RAM")
    models = load_together(folders, names, None, 4, threads=1).values()
    assert sum((one.scheduler.cache.budget - 640) * one.folder.spec.profile.cache for one in models) <= 10 * MIB
    pretend_memory(monkeypatch, sum(needs) - 1, "available RAM")
    monkeypatch.setattr(sessions, "import_onnxruntime", None)
    with pytest.raises(OliveExtError, match="Together these models take"):
        load_together(folders, names, None, 4)
    with pytest.raises(OliveExtError, match="Two models would be named 'model'"):
        load_together(folders, [], None, 4)
