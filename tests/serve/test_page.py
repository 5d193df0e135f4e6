"""The chat page in a real browser: on a server whose answers the test dictates, and on the real one."""

import json
import queue
import re
import socket
import threading

import pytest
import requests
import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, StreamingResponse
from playwright.sync_api import expect

from olive_ext.serve.accounting import Accounting
from olive_ext.serve.page import MAX_MARKDOWN, page_routes
from support.servers import served, until

END = "data: [DONE]\n\n"
CODE = "if a < b:\n    print('" + "wide " * 40 + "')"
RICH = f"""# Title
- one
- **two**

```python
{CODE}
```

| left | right |
| :-- | --: |
| 1 | 2 |

<img src=x onerror="window.ran=1"><script>window.ran=1</script> [bad](javascript:window.ran=1)
![picture](/picture.png) [good](/page)"""


class Scripted:
    """Each answer is what the test puts into its queue."""

    def __init__(self):
        self.app, self.requests, self.answers, self.refusal = FastAPI(), [], [], None
        self.models = [{"id": "vectors", "task": "embed"}, {"id": "one", "task": "generate"}]
        self.app.add_middleware(Accounting)
        self.app.include_router(page_routes())
        self.app.get("/v1/models")(lambda: {"data": self.models})

        @self.app.post("/v1/chat/completions")
        async def complete(request: Request):
            if self.refusal:
                return self.refusal
            self.answers.append(events := queue.Queue())
            self.requests.append(await request.json())
            return StreamingResponse(iter(events.get, None), media_type="text/event-stream")

    def say(self, text, field="content"):
        self.answers[-1].put(f"data: {json.dumps({'choices': [{'delta': {field: text}}]})}\n\n")

    def end(self, last=END):
        self.answers[-1].put(last)
        self.answers[-1].put(None)


@pytest.fixture
def server(page):
    scripted = Scripted()
    running = uvicorn.Server(uvicorn.Config(scripted.app, log_level="critical", ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=running.run, args=([listener],), daemon=True)
        thread.start()
        page.goto(f"http://127.0.0.1:{listener.getsockname()[1]}")
        expect(page.locator("#name")).to_have_text("one")
        yield scripted
        for events in scripted.answers:
            events.put(None)
        running.should_exit = running.force_exit = True
        thread.join()


def send(page, text, server=None):
    count = server and len(server.requests)
    expect(page.locator("#send")).to_be_enabled()
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")
    if server:
        until(lambda: len(server.requests) > count)


def click(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def test_markdown_is_rendered_safely_copied_and_kept(page, server):
    page.set_viewport_size({"width": 360, "height": 700})
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    send(page, "<b>Show</b> *me*", server)
    server.say("Let me <i>think</i>", "reasoning_content")
    expect(page.locator("summary")).to_have_text("Thinking…")
    server.say(RICH)
    server.end()
    expect(page.locator("#send")).to_be_enabled()
    page.get_by_label("Message").fill("a draft")
    for _ in range(2):
        expect(page.locator(".answer li strong")).to_have_text("two")
        expect(page.locator(".answer td").last).to_have_css("text-align", "right")
        expect(page.locator(".answer")).to_contain_text("<script>")
        expect(page.locator(".answer")).not_to_contain_text("think")
        expect(page.locator(".user")).to_have_text("<b>Show</b> *me*")
        expect(page.get_by_label("Message")).to_have_value("a draft")
        page.get_by_text("Reasoning").click()
        expect(page.get_by_text("Let me <i>think</i>")).to_be_visible()
        assert page.locator("#log :is(img, script, b, i, a[href^=javascript], a:not([target]))").count() == 0
        assert page.evaluate("!window.ran && log.scrollWidth <= log.clientWidth && document.body.scrollWidth <= 360")
        for name, text in (("Copy code", CODE), ("Copy answer", RICH)):
            click(page, name)
            expect(page.get_by_label(name)).to_have_text("Copied")
            assert page.evaluate("navigator.clipboard.readText()") == text
        page.reload()
    send(page, "Thanks", server)
    assert [message["content"] for message in server.requests[-1]["messages"]] == ["<b>Show</b> *me*", RICH, "Thanks"]


def test_nothing_that_was_typed_is_lost(page, server):
    box, status = page.get_by_label("Message"), page.locator("#status")
    for interrupt in (
        lambda: click(page, "Stop"),
        lambda: server.end(""),
        page.reload,
        lambda: click(page, "New chat"),
    ):
        send(page, "first", server)
        box.fill("second")
        interrupt()
        expect(box).to_have_value("first\n\nsecond")
        expect(page.locator(".user")).to_have_count(0)

    box.fill("once")
    page.locator("#send").dblclick()
    until(lambda: len(server.requests) == 5)
    server.say("Half an")
    expect(page.locator(".answer")).to_have_text("Half an")
    assert len(server.requests[-1]["messages"]) == 1
    page.reload()
    for _ in range(2):
        click(page, "New chat")
    expect(page.locator("article")).to_have_count(0)
    click(page, "Undo")
    expect(page.locator(".answer")).to_have_text("Half an")

    send(page, "again", server)
    server.say("Some")
    server.end('data: {"error": {"message": "It broke."}}\n\n')
    expect(status).to_contain_text("The server failed: It broke.")
    expect(page.locator(".answer").last).to_have_text("Some")
    for code, words in ((503, "Try again in a moment"), (502, "status 502"), (413, "Shorten your message")):
        server.refusal = JSONResponse("not ours", code)
        send(page, "kept")
        expect(status).to_contain_text(words)
        expect(box).to_have_value("kept")


def test_scrolling_and_selecting_are_left_alone(page, server):
    def grow(word):
        server.say(f" {word}" + "\n\nline" * 20 + f" {word}")
        expect(page.locator(".answer p").last).to_contain_text(word)

    def gap():
        return page.evaluate("log.scrollHeight - log.scrollTop - log.clientHeight")

    server.models.append({"id": "two", "task": "generate"})
    page.reload()
    page.get_by_label("Model").select_option("two")
    send(page, "Go", server)
    assert server.requests[0]["model"] == "two"
    grow("alpha")
    grow("beta")
    assert gap() < 2
    top = page.evaluate("log.scrollTop -= 10")
    grow("gamma")
    assert page.evaluate("log.scrollTop") == top
    page.evaluate("log.scrollTop = log.scrollHeight")
    grow("delta")
    assert gap() < 2
    page.locator(".answer p").last.dblclick(position={"x": 8, "y": 10})
    top = page.evaluate("log.scrollTop")
    grow("epsilon")
    assert page.evaluate("[getSelection().toString().trim(), log.scrollTop]") == ["line", top]


@pytest.mark.slow
def test_the_real_server_and_its_failures(page, quantized):
    box, status = page.get_by_label("Message"), page.locator("#status")
    with served(quantized, "--api-key", "sésame", "--name", "<b>tiny</b>", "--context", 128) as url:
        assert requests.post(f"{url}/markdown", "a").status_code == 401
        key = {"Authorization": "Bearer sésame".encode()}
        assert requests.post(f"{url}/markdown", "*a*", headers=key).text == "<p><em>a</em></p>\n"
        assert requests.post(f"{url}/markdown", "a" * (MAX_MARKDOWN + 1), headers=key).status_code == 413
        sparse_table = "|a" * 100 + "\n" + "|-" * 100 + "\na" * 9999
        assert requests.post(f"{url}/markdown", sparse_table, headers=key).status_code == 413
        # A sampled answer may end before its limit, and a greedy one of this model never does.
        page.route(
            "**/chat/completions",
            lambda route: route.continue_(post_data=route.request.post_data_json | {"temperature": 0}),
        )
        page.goto(url)
        expect(status).to_contain_text("needs its API key")
        page.get_by_label("API key").fill("钥匙")
        click(page, "Use key")
        expect(status).to_contain_text("That API key is wrong")
        page.get_by_label("API key").fill("sésame")
        click(page, "Use key")
        expect(page.locator("#name")).to_have_text("<b>tiny</b>")
        page.reload()
        send(page, "Hello")
        expect(status).to_contain_text("cut off", timeout=30_000)
        expect(page.locator(".answer")).to_have_text(re.compile(r"\S"))
        send(page, long := "More " * 100 + "please")
        expect(status).to_contain_text("too long for the model. Shorten your message, or start a new chat")
        expect(box).to_have_value(long)
    send(page, "Anyone?")
    expect(status).to_contain_text("Check that olive-ext serve is still running")
    expect(box).to_have_value("Anyone?")
