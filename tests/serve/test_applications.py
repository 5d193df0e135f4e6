"""What applications do through OpenAI's client: tools, schemas, reasoning, scores and responses."""

import json
import re
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
import requests

from olive_ext.runtime import Model
from olive_ext.runtime.call_formats import HERMES, ToolCall
from olive_ext.serve.chat_completions import ChatCompletion, ChatReply
from olive_ext.serve.choices import Span
from olive_ext.serve.responses import ResponseFields, ResponseWriter
from support.scripting import TOOLS, WEATHER, say, with_template
from support.servers import running, served, until
from support.workflows import command_line

HELLO = [{"role": "user", "content": "Hello, 模型"}]
PARIS = [{"role": "user", "content": "What is the weather in Paris?"}]
GREEDY = {"model": "model", "temperature": 0}


class Place(pydantic.BaseModel):
    city: Literal["Paris", "Rome"]
    is_capital: bool


@pytest.fixture(scope="module")
def url(quantized):
    with served(quantized) as address:
        yield address


@pytest.fixture(scope="module")
def client(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)


def chat(url, **fields):
    return requests.post(f"{url}/v1/chat/completions", json={"messages": HELLO, "max_tokens": 12, "seed": 1} | fields)


def test_a_real_model_without_a_tool_template(smol):
    with served(smol, "--max-batch", 1) as url:
        create = openai.OpenAI(base_url=f"{url}/v1", api_key="none").chat.completions
        asked = {"messages": PARIS, "tools": TOOLS[:1], "max_tokens": 50, **GREEDY}
        whole = create.create(tool_choice="required", **asked).choices[0]
        (call,) = whole.message.tool_calls
        assert (whole.finish_reason, whole.message.content) == ("tool_calls", None)
        jsonschema.validate(json.loads(call.function.arguments), WEATHER)
        assert json.loads(call.function.arguments)["city"] == "Paris"
        history = [*PARIS, whole.message, {"role": "tool", "tool_call_id": call.id, "content": "Sunny, 23 degrees."}]
        assert (
            create.create(**asked | {"messages": history, "tool_choice": "none", "max_tokens": 4})
            .choices[0]
            .message.content
        )
        begun = {"messages": [*PARIS, {"role": "assistant", "content": "Paris is the capital of"}], "max_tokens": 1}
        continued = create.create(extra_body={"continue_final_message": True}, **asked | begun | {"tools": []})
        assert continued.choices[0].message.content == " France"


def test_a_named_call_whole_and_streamed(client):
    asked = {"messages": HELLO, "tools": [openai.pydantic_function_tool(Place)], **GREEDY}
    asked["tool_choice"] = {"type": "function", "function": {"name": "Place"}}
    whole = client.chat.completions.parse(**asked).choices[0].message.tool_calls[0].function
    with client.chat.completions.stream(**asked) as stream:
        streamed = stream.get_final_completion().choices[0]
    assert isinstance(whole.parsed_arguments, Place) and streamed.finish_reason == "tool_calls"
    assert streamed.message.tool_calls[0].function.parsed_arguments == whole.parsed_arguments


def test_structured_output(client, url):
    parsed = client.chat.completions.parse(messages=HELLO, model="model", response_format=Place, n=3, seed=1)
    assert [type(choice.message.parsed) for choice in parsed.choices] == [Place] * 3
    assert isinstance(client.responses.parse(input="Hi", model="model", text_format=Place).output_parsed, Place)
    assert chat(url, response_format={"type": "json_object"}).json()["choices"][0]["message"]["content"][0] == "{"
    for fields in ({"structured_outputs": {"choice": ["yes"]}}, {"guided_regex": "yes"}, {"grammar": 'root ::= "yes"'}):
        assert chat(url, **fields).json()["choices"][0]["message"]["content"] == "yes"
    guided = {"guided_decoding_guide_type": "json_schema", "guided_decoding_guide": '{"const": [1]}'}
    reply = requests.post(f"{url}/v2/models/ensemble/generate", json={"text_input": "a", "max_tokens": 9} | guided)
    assert reply.json()["text_output"] == "a[1]"


def test_several_answers_with_their_log_probs(client):
    asked = {"messages": HELLO, "model": "model", "max_tokens": 30, "logprobs": True, "top_logprobs": 3}
    whole, streamed = client.chat.completions.create(n=3, seed=4, **asked), [[], [], []]
    for chunk in client.chat.completions.create(n=3, seed=4, stream=True, **asked):
        (choice,) = chunk.choices
        streamed[choice.index] += choice.logprobs.content if choice.logprobs else []
    assert streamed == [choice.logprobs.content for choice in whole.choices]
    assert whole.choices[2].message == client.chat.completions.create(seed=6, **asked).choices[0].message
    assert len({choice.message.content for choice in whole.choices}) == 3
    for choice in whole.choices:
        entries = [one for one in choice.logprobs.content if one.token not in ("<s>", "<pad>")]
        spelled = bytes(byte for one in entries for byte in one.bytes).decode(errors="replace")
        assert spelled.rstrip("\ufffd") == choice.message.content.rstrip("\ufffd")
        assert all(len(one.top_logprobs) == 3 and one.logprob <= one.top_logprobs[0].logprob for one in entries)


def test_prompts_are_scored(client, quantized):
    prompts, model = [[5, 6, 7, 8], [9, 10]], Model(quantized, max_batch=32, threads=1)
    reply = client.completions.create(prompt=prompts, echo=True, logprobs=1, max_tokens=1, **GREEDY)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (6, 2)
    for prompt, choice in zip(prompts, reply.choices, strict=True):
        expected, found = model.generate(prompt, max_tokens=1, log_probs=True, prompt_log_probs=True), choice.logprobs
        assert found.token_logprobs == [None, *expected.prompt_log_probs, *expected.log_probs]
        assert found.top_logprobs[0] is None and found.top_logprobs[-1] == {found.tokens[-1]: expected.log_probs[0]}
    only = client.completions.create(prompt="The fox", echo=True, logprobs=0, max_tokens=0, **GREEDY).choices[0]
    assert only.text == "".join(only.logprobs.tokens) == "The fox"
    assert all(map("The fox".startswith, only.logprobs.tokens, only.logprobs.text_offset, strict=True))


def test_responses(client):
    expected = client.chat.completions.create(messages=HELLO, max_tokens=20, **GREEDY).choices[0].message.content
    whole = client.responses.create(input=HELLO[0]["content"], max_output_tokens=20, **GREEDY)
    assert (whole.output_text, whole.status, whole.usage.output_tokens) == (expected, "incomplete", 20)
    openai.types.responses.Response.model_validate(whole.to_dict())
    tool = {"type": "function", "name": "Place", "parameters": Place.model_json_schema(), "strict": False}
    asked = {"tools": [tool], "tool_choice": {"type": "function", "name": "Place"}, **GREEDY}
    with client.responses.stream(input=HELLO, **asked) as stream:
        (call,) = stream.get_final_response().output
    Place.model_validate_json(call.arguments)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "done"}
    assert client.responses.create(input=[*HELLO, call, result], max_output_tokens=1, **GREEDY).usage.input_tokens > 99
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        client.responses.create(input="a", previous_response_id=whole.id, **GREEDY)


def test_reasoning_text_and_calls_keep_apart_in_replies(exact, tmp_path):
    model = with_template(exact, tmp_path, "{{ tools }}{{ messages }}{{ enable_thinking }}<tool_call>", ["<think>"])
    model.context, calls = 4000, [ToolCall("now", {}), ToolCall("get-weather", {"city": "é"})]
    fields, asked = ResponseFields.with_chat({"input": "a", "tools": TOOLS, "stream": True})
    (answer,) = asked.prepare(model)
    say(answer, f"<think>Hm.</think>So.{HERMES.write(calls)}")
    spans = [Span(0, n, n + 1, n + 1 == len(answer.pieces)) for n in range(len(answer.pieces))]

    state, reply = openai.lib.streaming.chat.ChatCompletionStreamState(), ChatReply(asked, [answer], "m")
    for choice in (*reply.opening(), *map(reply.choice, spans)):
        state.handle_chunk(openai.types.chat.ChatCompletionChunk.model_validate(reply.head | {"choices": [choice]}))
    message = state.get_final_completion().choices[0].message
    assert (message.reasoning_content, message.content) == ("Hm.", "So.")
    assert [(one.function.name, json.loads(one.function.arguments)) for one in message.tool_calls] == calls
    back = ChatCompletion.of({"messages": [message.to_dict()], "chat_template_kwargs": {"enable_thinking": False}})
    assert re.search("'reasoning_content': 'Hm.'.*False", model.tokenizer.decode(back.prepare(model)[0].request.prompt))

    writer, kinds = (
        ResponseWriter(fields, asked, answer, "m"),
        pydantic.TypeAdapter(openai.types.responses.ResponseStreamEvent),
    )
    events = [
        kinds.validate_json(json.dumps(one)) for part in (writer.opening(), *map(writer.events, spans)) for one in part
    ]
    assert [one.sequence_number for one in events] == list(range(len(events)))
    final = events[-1].response
    assert [item.type for item in final.output] == ["reasoning", "message", "function_call", "function_call"]
    assert (final.output[0].content[0].text, final.output_text) == ("Hm.", "So.")
    again = ResponseFields.with_chat({"input": [item.to_dict() for item in final.output]})[1].history()
    assert [(one["reasoning_content"], one["content"], len(one["tool_calls"])) for one in again] == [("Hm.", "So.", 2)]


def test_fields_of_other_servers(url):
    def answer(**fields):
        reply = chat(url, **fields)
        assert reply.ok, reply.text
        return reply.json()["choices"][0]

    inert = {"metadata": {"a": "b"}, "parallel_tool_calls": True, "service_tier": "auto", "prompt_cache_key": "k"}
    inert |= {"top_k": -1, "min_p": 0, "store": True, "cache_prompt": True, "mirostat": 0, "keep_alive": "5m"}
    assert answer(**inert) == answer() != answer(temperature=0) == answer(min_p=1)
    assert (
        answer(repeat_penalty=9)
        == answer(repetition_penalty=9)
        != answer(repeat_penalty=9, repeat_last_n=0)
        == answer()
    )
    tokens = answer(return_token_ids=True)["token_ids"]
    assert answer(return_token_ids=True, stop_token_ids=tokens[:1])["token_ids"] == tokens[:1]
    assert answer(return_token_ids=True, logit_bias=[[tokens[0], False]])["token_ids"][0] != tokens[0]
    assert len(answer(prompt_logprobs=1, truncate_prompt_tokens=5)["prompt_logprobs"]) == 5
    assert answer(tools=TOOLS[1:])["message"]["content"]
    for most in (-1, 4096):
        reply = chat(url, messages=[{"role": "user", "content": "z" * 600}], max_tokens=most, ignore_eos=True).json()
        assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (640, "length")
    for name in ("mirostat", "temprature", "use_beam_search"):
        assert chat(url, **{name: 2}).json()["error"]["param"] == name


def test_tokenizing(url):
    def post(path, **fields):
        return requests.post(url + path, json=fields).json()

    found = post("/tokenize", prompt="<s>The 模型", return_token_strs=True)
    assert found["tokens"] == post("/tokenize", content="<s>The 模型")["tokens"] and found["token_strs"][0] == "<s>"
    assert post("/detokenize", tokens=found["tokens"]) == dict.fromkeys(("prompt", "content"), "<s>The 模型")
    assert post("/tokenize", messages=HELLO)["count"] == chat(url).json()["usage"]["prompt_tokens"]
    assert "no token -1" in post("/detokenize", tokens=[-1])["error"]["message"]
    assert "characters" in post("/tokenize", prompt="a" * 600_000)["error"]["message"]


def test_each_request_has_a_line_without_its_text(quantized):
    line = command_line("olive-ext", "serve", quantized, "--port", 0, "--threads", 1, "--max-batch", 1)
    with running(line, r"at (http://[^,]+),") as (process, found):
        chat(found[1], messages=[{"role": "user", "content": "SECRET"}], **{"odd\nname": "SECRET"})
        chat(found[1], temperature="SECRET")
        requests.get(f"{found[1]}/a%1B%0Ab?SECRET")
        log = until(lambda: len(lines := process.log.read_text().splitlines()[2:]) >= 3 and lines)
    assert re.search(r'"POST /v1/chat/completions" 200 .*dropped="odd\\nname".* generated=12 .*"length"', log[0])
    assert " 400 " in log[1] and " 404 " in log[2] and len(log) == 3
    assert all(one.isprintable() and "SECRET" not in one for one in log)
