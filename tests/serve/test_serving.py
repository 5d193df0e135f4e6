"""The server, through real clients."""

import json
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import numpy as np
import openai
import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families

from olive_ext.runtime import Model
from olive_ext.serve.guard import Access
from olive_ext.serve.service import Service
from support.servers import events, served, until
from support.workflows import command

GENERATE, CHAT = "/v2/models/ensemble/generate", "/v1/chat/completions"
ASK = {"text_input": "The quick 模型", "max_tokens": 20}
HELLO = [{"role": "user", "content": "Hello, 模型"}]


@pytest.fixture(scope="module")
def url(quantized):
    with served(quantized, "--name", "tiny") as address:
        yield address


@pytest.fixture(scope="module")
def model(quantized):
    return Model(quantized, max_batch=32, threads=1)


def metric(url, name, **labels):
    families = text_string_to_metric_families(requests.get(f"{url}/metrics").text)
    return sum(s.value for family in families for s in family.samples if (s.name, s.labels) == (name, labels))


def test_the_documented_curl_line(url, model):
    if not shutil.which("curl"):
        pytest.skip("there is no curl")
    body = (
        '{"text_input": "What is machine learning?", "max_tokens": 20, "bad_words": "", "stop_words": "", '
        '"pad_id": 2, "end_id": 2}'
    )
    reply = subprocess.run(["curl", "-X", "POST", url[7:] + GENERATE, "-d", body], capture_output=True, check=True)
    text = "What is machine learning?" + model.generate("What is machine learning?", raw=True, max_tokens=20).text
    assert json.loads(reply.stdout) == {"model_name": "ensemble", "model_version": "1", "text_output": text}


def test_the_ensembles_fields(url, model):
    def ask(**fields):
        return requests.post(url + GENERATE, json=ASK | {"exclude_input_in_output": True} | fields).json()

    expected = model.generate(ASK["text_input"], raw=True, max_tokens=20, log_probs=True)
    stop = expected.text[5:8]
    assert ask(stop_words=[stop, ""])["text_output"] == expected.text[: expected.text.index(stop) + 3]
    ended = ask(end_id=expected.tokens[0], id="mine")
    assert (ended["text_output"], ended["id"]) == ("", "mine")
    assert ask(return_log_probs=True)["cum_log_probs"] == pytest.approx(sum(expected.log_probs))
    sampled = ask(temperature=1.5, random_seed=4, beam_width=1)
    assert sampled == ask(parameters={"temperature": [1.5], "seed": 4}) != ask(temperature=1.5, seed=5)
    stream = requests.post(f"{url}/v2/models/ensemble/versions/1/generate_stream", json=ASK | {"stream": True})
    pieces = [event["text_output"] for event in events(stream.text)]
    assert stream.headers["content-type"] == "text/event-stream; charset=utf-8"
    assert len(pieces) > 5 and "".join(pieces) == expected.text
    assert len(events(requests.post(url + GENERATE + "_stream", json=ASK).text)) == 1


def test_tritonclient(url):
    triton = pytest.importorskip("tritonclient.http")
    client = triton.InferenceServerClient(url[7:])
    assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("ensemble")
    assert not client.is_model_ready("other") and client.get_server_metadata()["name"] == "olive-ext"
    assert {"name": "max_tokens", "datatype": "INT32", "shape": [1]} in client.get_model_metadata("ensemble")["inputs"]
    arrays = {"text_input": np.array([[ASK["text_input"]]], object), "max_tokens": np.array([[20]], np.int32)}
    arrays |= {"bad_words": np.array([["", "zz"]], object), "top_p": np.zeros((1, 1), np.float32)}
    for binary in (True, False):
        inputs = [
            triton.InferInput(name, array.shape, triton.np_to_triton_dtype(array.dtype)).set_data_from_numpy(
                array, binary
            )
            for name, array in arrays.items()
        ]
        found = client.infer("ensemble", inputs, outputs=[triton.InferRequestedOutput("text_output")])
        assert found.as_numpy("text_output")[0] == requests.post(url + GENERATE, json=ASK).json()["text_output"]
    with pytest.raises(triton.InferenceServerException, match="max_tokens"):
        client.infer("ensemble", inputs[:1])


def test_the_openai_client(url, model):
    client, greedy = openai.OpenAI(base_url=f"{url}/v1", api_key="none"), {"model": "tiny", "temperature": 0}
    assert [card.id for card in client.models.list()] == [client.models.retrieve("tiny").id] == ["tiny"]
    expected = model.generate(HELLO, max_tokens=20)
    whole = client.chat.completions.create(messages=HELLO, max_completion_tokens=20, n=1, **greedy)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (expected.text, "length")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (expected.prompt_tokens, 20)
    with client.chat.completions.stream(
        messages=HELLO, max_tokens=20, stream_options={"include_usage": True}, **greedy
    ) as stream:
        stream.until_done()
    assert stream.current_completion_snapshot.choices[0].message.content == expected.text
    assert stream.current_completion_snapshot.usage == whole.usage
    history = [
        *HELLO,
        whole.choices[0].message.model_dump(),
        {"role": "user", "content": [{"type": "text", "text": "a"}]},
    ]
    assert client.chat.completions.create(messages=history, max_tokens=1, **greedy).usage.completion_tokens == 1

    text = model.generate(start := ASK["text_input"], raw=True, max_tokens=16).text
    assert client.completions.create(prompt=[start], echo=True, **greedy).choices[0].text == start + text
    ids = model.tokenizer.encode(start)
    chunks = list(client.completions.create(prompt=ids, stop=text[6:9], stream=True, **greedy))
    assert "".join(chunk.choices[0].text for chunk in chunks) == text[: text.index(text[6:9])]
    assert chunks[-1].choices[0].finish_reason == "stop"
    with pytest.raises(openai.NotFoundError, match="this server has 'tiny'"):
        client.completions.create(prompt="a", model="gpt-4")
    with pytest.raises(openai.BadRequestError) as refused:
        client.chat.completions.create(messages=HELLO, tools=[{"type": "function"}], **greedy)
    assert refused.value.param == "tools"


def test_a_later_turn_reuses_whole_pieces_and_gets_the_same_answer(url, quantized):
    history = [{"role": "user", "content": "z" * 300}]
    requests.post(url + CHAT, json={"messages": history, "max_tokens": 3})
    history += [{"role": "assistant", "content": "Yes."}, *HELLO]
    reply = requests.post(url + CHAT, json={"messages": history, "max_tokens": 30, "seed": 1}).json()
    fresh = Model(quantized, max_batch=32, threads=1).generate(history, max_tokens=30, seed=1, temperature=1)
    assert reply["usage"]["prompt_tokens_details"] == {"cached_tokens": 256}
    assert reply["choices"][0]["message"]["content"] == fresh.text


def test_concurrent_answers_equal_solo_ones(url):
    def ask(number):
        fields = {"text_input": "模型 fox " * (number + 1), "max_tokens": 10 + 5 * number, "return_log_probs": True}
        return requests.post(url + GENERATE, json=fields | {"temperature": number % 2, "seed": number}).json()

    before, alone = metric(url, "olive_ext_tokens_total", kind="generated"), list(map(ask, range(20)))
    counted = metric(url, "olive_ext_tokens_total", kind="generated") - before
    assert counted == sum(len(reply["output_log_probs"]) for reply in alone)
    with ThreadPoolExecutor(20) as pool:
        assert list(pool.map(ask, range(20))) == alone


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        (GENERATE, {"text_input": "a"}, 400, "'max_tokens'"),
        (GENERATE, ASK | {"beam_width": 4}, 400, "'beam_width'"),
        (GENERATE, ASK | {"parameters": {"temprature": 1}}, 400, "Did you mean 'temperature'"),
        (GENERATE, ASK | {"parameters": {"max_tokens": 3}}, 400, "given twice"),
        (GENERATE, ASK | {"stream": True}, 400, "'stream'"),
        (GENERATE, ASK | {"max_tokens": 640}, 400, "the context is 640"),
        (GENERATE, ASK | {"text_input": "a" * 99_999}, 400, "99999 characters"),
        (GENERATE, ASK | {"text_input": "\ud800"}, 400, "Unicode"),
        (GENERATE, ASK | {"end_id": 9999}, 400, "no token 9999"),
        (GENERATE, ASK | {"stop_words": ["a"] * 300}, 400, "'stop_words'"),
        (GENERATE, b'{"text_input": "a", "max_tokens": 1, "top_p": NaN}', 400, "'top_p'"),
        (GENERATE, b'{"text_input": "a", "max_tokens": 1' + b"0" * 5000 + b"}", 400, "number"),
        (GENERATE, b"{'text_input'", 400, "not valid JSON"),
        (GENERATE, b"[" * 99_999, 400, "nested too deeply"),
        (GENERATE, b" " * (4 * 2**20 + 1), 413, "4.0 MiB"),
        ("/v2/models/ensemble/infer", {"inputs": [3]}, 400, "'inputs'"),
        ("/v2/models/other/generate", ASK, 404, "there is 'ensemble'"),
        ("/v2/health/live", ASK, 405, "POST"),
        (CHAT, {"messages": HELLO, "n": 129}, 400, "'n'"),
        (CHAT, {"messages": HELLO, "response_format": {"type": "json_schema"}}, 400, "'response_format'"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "type 'text'"),
        (CHAT, {"messages": []}, 400, "'messages'"),
        ("/v1/completions", {"prompt": ["a"] * 129}, 400, "at most 128"),
        ("/v1/completions", {"prompt": "a", "logprobs": 21}, 400, "'logprobs'"),
    ],
    ids=lambda value: f"{value!a:.40}",
)
def test_refusals_name_their_cause(url, path, body, status, message):
    reply = requests.post(url + path, data=body if isinstance(body, bytes) else json.dumps(body))
    error = reply.json()["error"]
    assert reply.status_code == status and message in (error["message"] if path.startswith("/v1") else error)


def test_a_body_without_a_length_is_limited_too(url):
    assert requests.post(url + GENERATE, data=(b" " * 2**20 for _ in range(5))).status_code == 413


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "http://pages.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Host": "pages.example", "Origin": "http://pages.example"}, 403),
        ({"Host": "localhost.pages.example"}, 403),
        ({"Host": "localhost:9", "Origin": "http://localhost:9"}, 200),
        ({"Host": "[::1]:8000"}, 200),
    ],
)
def test_other_origins_and_host_names(url, headers, status):
    assert requests.post(url + GENERATE, json=ASK, headers=headers).status_code == status


def test_other_addresses_need_a_key(quantized, url):
    done = command("olive-ext", "serve", quantized, "--host", "0.0.0.0", env={"OLIVE_EXT_API_KEY": ""})
    assert done.returncode == 1 and "needs an API key" in done.stderr
    assert "Choose another" in command("olive-ext", "serve", quantized, "--port", urlsplit(url).port).stderr
    everywhere = Access("0.0.0.0", "key", ["Models.example"])
    assert everywhere.knows("192.0.2.7:8000") and everywhere.knows("models.example")
    assert not everywhere.knows("pages.example") and not Access().knows("192.0.2.7")


def open_request(url, **fields):
    """A request whose connection stays open until the socket is closed."""
    body, place = json.dumps({"text_input": "Once", "max_tokens": 4000, "min_length": 4000} | fields), urlsplit(url)
    connection = socket.create_connection((place.hostname, place.port))
    route = GENERATE + "_stream" * fields.get("stream", False)
    connection.sendall(
        f"POST {route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
    )
    return connection


def test_a_full_queue_refuses_and_a_dropped_connection_frees_its_slot(smol):
    with served(smol, "--max-batch", 2, "--max-queue", 1) as url:
        connections = [open_request(url, stream=streamed) for streamed in (True, False, False)]
        until(lambda: [metric(url, f"olive_ext_{kind}_requests") for kind in ("running", "waiting")] == [2, 1])
        refused = requests.post(url + GENERATE, json=ASK)
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        for connection in connections:
            connection.close()
        until(lambda: metric(url, "olive_ext_requests_total", outcome="cancelled") == 3, 10)
        assert requests.post(url + GENERATE, json=ASK).ok and not metric(url, "olive_ext_running_requests")


def test_closing_the_service_ends_its_answers_with_an_error(quantized):
    service = Service(Model(quantized))
    answers = [service.model.prepare([5], max_tokens=600, end_ids=[]) for _ in range(50)]
    for answer in answers:
        service.submit(answer)
    service.close()
    assert all(answer.finish_reason for answer in answers) and "shut down" in str(answers[-1].error)


def test_only_health_and_the_page_go_without_the_key(quantized):
    with served(quantized, "--api-key", "sesame") as url:
        wrong = {"Authorization": "Bearer sesamé"}
        for path, status in {"/metrics": 401, "/v1/models": 401, "/health": 200, "/v2/health/ready": 200}.items():
            assert requests.get(url + path, headers=wrong).status_code == status
        assert requests.post(f"{url}/tokenize", json={"prompt": "a"}).status_code == 401
