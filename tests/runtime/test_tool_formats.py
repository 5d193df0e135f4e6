"""Tool calls and reasoning in each family's notation. CHAT_TEMPLATES names a folder of the real templates."""

import json
import os
from pathlib import Path

import jsonschema
import numpy as np
import pytest

from olive_ext.runtime.answer_parser import Layout, parser_for
from olive_ext.runtime.call_formats import FORMATS, HARMONY, HERMES, ToolCall
from olive_ext.runtime.call_reading import read_calls
from olive_ext.runtime.chat_format import ChatFormat
from olive_ext.runtime.history import checked_history
from olive_ext.runtime.options import make_options
from support.scripting import MARKERS, TOOLS, WEATHER, babble, say, with_template

ASK = [{"role": "user", "content": "QUESTION"}]
PARIS, NOW = ToolCall("get-weather", {"city": "12", "days": 3}), ToolCall("now", {})
JSON = '{"name": "get-weather", "arguments": {"city": "12", "days": 3}}'
PYTHON = "get-weather(city='12', days=3)"
ARGUMENTS = json.dumps(PARIS.arguments)
XML = "<function=get-weather>\n<parameter=city>\n12\n</parameter>\n<parameter=days>\n3\n</parameter>\n</function>"
SAID = [
    ("<tool_call>", f'<think>\nHm.\n</think>\n\n<tool_call>\n{JSON}\n</tool_call>\n<tool_call>\n{{"name": "now"}}'),
    (
        "<tool_call>",
        f"<think>Hm.</think><tool_call>\n{XML}\n</tool_call><tool_call><function=now></function></tool_call>",
    ),
    ("ipython<|end_header_id|>", JSON.replace("arguments", "parameters") + '; {"name": "now", "parameters": {}}'),
    ("[TOOL_CALLS]", f'[TOOL_CALLS] [{JSON}, {{"name": "now", "arguments": {{}}, "id": "abcdefghi"}}]'),
    ("[ARGS]", f"[THINK]Hm.[/THINK][TOOL_CALLS]get-weather[ARGS]{ARGUMENTS}[TOOL_CALLS]now[ARGS]{{}}"),
    ("[CALL_ID]", f"[TOOL_CALLS]get-weather[CALL_ID]a[ARGS]{ARGUMENTS}[TOOL_CALLS]now[CALL_ID]b[ARGS]{{}}"),
    ("<|tool_call|>", f'<|tool_call|>[{JSON}, {{"name": "now", "arguments": "{{}}"}}]'),
    ("<|/tool|>", f'<|tool_call|>[{JSON}, {{"name": "now"}}]<|/tool_call|>'),
    ("<|/tool|>", f'functools[{JSON}, {{"name": "now"}}]'),
    ("<|tool_call_start|>", f"<|tool_call_start|>[{PYTHON}, now()]<|tool_call_end|>"),
    ("<function_calls>", f"<function_calls>{PYTHON}\nnow()</function_calls>"),
    (
        "<|tool_call>",
        '<|channel>thought\nHm.<channel|><|tool_call>call:get-weather{city:<|"|>12<|"|>,days:3}<tool_call|>'
        "<|tool_call>call:now{}<tool_call|><|tool_response>more",
    ),
    (
        HARMONY.sign,
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary to=functions.get-weather "
        f"<|constrain|>json<|message|>{ARGUMENTS}<|call|>more",
    ),
]


def family(exact, home, sign, said, special=True):
    """Its template shows the family's sign, and what opens its reasoning."""
    thinks = "".join(word for word in ("<think>", "[THINK]", "<|channel>thought") if word in said)
    template = (
        "{% if tools %}{{ tools | tojson }}" + sign + "{% endif %}" + thinks + "{% for m in messages %}"
        "{{ m.content }}" + ("{% if m.tools %}<|/tool|>{% endif %}" if sign == "<|/tool|>" else "") + "{% endfor %}:"
    )
    needed = [word for word in ("[THINK]", "<|channel>", "<|call|>", "<|tool_response>") if word in said]
    return with_template(exact, home, template, MARKERS.findall(said) if special else needed)


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize(("sign", "said"), SAID, ids=range(len(SAID)))
def test_each_notation_is_read_and_can_be_forced(exact, tmp_path, sign, said, special):
    model = family(exact, tmp_path, sign, said, special)
    model.context = 4000
    found = say(model.prepare(ASK, tools=TOOLS), said)
    assert found.tool_calls == ([PARIS] if sign == HARMONY.sign else [PARIS, NOW])
    assert (found.text, found.reasoning, found.finish_reason) == ("", "Hm." * ("Hm." in said), "end")
    assert say(model.prepare(ASK, tools=TOOLS, parallel_tool_calls=False), said).tool_calls == [PARIS]

    form, strict = found.request.layout.format, [TOOLS[0]["function"] | {"strict": True}]
    lead = "<|channel|>final<|message|>" * (form is HARMONY)
    assert say(model.prepare(ASK, tools=strict), lead + "No need.").text == "No need."
    assert say(model.prepare(ASK, tools=strict), form.write([PARIS])).tool_calls == [PARIS]
    wrong = say(model.prepare(ASK, tools=strict), form.write([PARIS]).replace('"days": 3', '"days": 0'))
    assert all(call.arguments.get("days") != 0 for call in wrong.tool_calls)
    for seed, choice in enumerate(("required", "get-weather")):
        forced = babble(model.prepare(ASK, tools=TOOLS, tool_choice=choice, thinking=False), seed)
        assert forced.finish_reason != "end" or (forced.tool_calls and not forced.text)
        assert forced.finish_reason == "end" or not special
        for name, arguments in forced.tool_calls:
            jsonschema.validate(arguments, WEATHER if name == "get-weather" else {"maxProperties": 0})


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize(
    ("sign", "thought"),
    [
        ("", "<think>\nNot {JSON}.\n</think>\n\n"),
        ("", "[THINK]Not {JSON}.[/THINK]"),
        ("", "<|channel>thought\nNot {JSON}.\n<channel|>"),
        (HARMONY.sign, "<|channel|>analysis<|message|>Not {JSON}.<|end|><|start|>assistant<|channel|>final<|message|>"),
    ],
)
def test_a_schema_begins_after_the_reasoning(exact, tmp_path, sign, thought, special):
    model = family(exact, tmp_path, sign, thought, special)
    for options in ({}, {"json_schema": WEATHER}):
        found = say(model.prepare(ASK, stop_words="JSON", **options), thought + ARGUMENTS)
        assert (found.reasoning, found.text) == ("Not {JSON}.", ARGUMENTS)


def test_reasoning_that_the_prompt_opens(exact, tmp_path):
    model = with_template(exact, tmp_path, "{{ messages[-1].content }}{{ effort }}<think>\n", ["<think>", "</think>"])
    found = say(model.prepare(ASK, json_schema=WEATHER), f"Hm.\n</think>\n\n{ARGUMENTS}")
    assert (found.reasoning, found.text) == ("Hm.", ARGUMENTS)
    found = say(model.prepare(ASK, thinking=False, template_args={"effort": "!"}), "Yes.")
    assert model.tokenizer.decode(found.request.prompt, specials=True) == "QUESTION!<think>\n\n</think>\n\n"
    assert (found.reasoning, found.text) == ("", "Yes.")


def test_the_parts_do_not_depend_on_where_tokens_end():
    layout = Layout(("<think>", "</think>"), "fresh", True, HERMES, {"now": {}})
    words = ["<think>", "</think>", "<tool_call>", "</tool_call>", '{"name": "now"}', " ", "\n", "a", "<", "{"]
    for seed in range(400):
        random, results = np.random.default_rng(seed), []
        text = "".join(random.choice(words, 7))
        for cuts in ([], sorted(random.integers(0, len(text), 9)), range(len(text))):
            parser = parser_for(layout)
            pieces = [parser.add(text[a:b], last=b is None) for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
            results.append([[one for piece in pieces for one in piece[part]] for part in range(3)])
        assert results[0] == results[1] == results[2], text


def test_what_is_no_call_stays_text():
    layout = Layout(("<think>", "</think>"), "fresh", True, HERMES, {"now": {}})
    for text in ('<tool_call>{"name": "now", "arguments": {"a', '{"name": "Ann"}', " a <think> b ", "<tool_call>"):
        assert parser_for(layout).add(text, last=True) == (text, "", ())
    call = ToolCall("now", {"code": "</tool_call> <think>"})
    assert parser_for(layout).add(f"So.\n{HERMES.write([call])}\n", last=True) == ("So.", "", (call,))


def random_value(random, depth=0):
    text = "".join(random.choice(list("a \"'\\\n,:)]}é😀\x01"), random.integers(6)))
    if depth < 3 and random.random() < 0.5:
        inner = [random_value(random, depth + 1) for _ in range(random.integers(3))]
        return inner if random.random() < 0.5 else {f"{text}{n}": one for n, one in enumerate(inner)}
    return [text, text, None, True, int(random.integers(-99, 99)), float(random.normal()) * 1e-7][random.integers(6)]


def test_any_value_is_read_as_json_and_python_write_it():
    for seed in range(300):
        call = ToolCall("a.b", {"x": random_value(np.random.default_rng(seed))})
        texts = [f"a.b(x={call.arguments['x']!r})", json.dumps(call._asdict())]
        texts += [form.write([call]).removeprefix(form.opener).removesuffix(form.closer) for form in FORMATS[1:]]
        assert all(read_calls(text, {}) == [call] for text in texts), texts


def test_a_template_without_tools_gets_them_as_text(exact, tmp_path):
    strict = (
        "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('no') }}"
        "{% endif %}{{ m.content }}</s>{% endfor %}"
    )
    model = with_template(exact, tmp_path, strict, [])
    model.context = 4000
    results = [{"role": "tool", "content": text} for text in ("sun</s>", "noon")]
    history = [*ASK, {"role": "assistant", "content": None, "tool_calls": [PARIS, NOW]}, *results, *ASK]
    prompt = model.prepare(history, tools=TOOLS).request.prompt
    assert prompt.count(model.tokenizer.end_id) == 3
    assert all(part in model.tokenizer.decode(prompt) for part in ("The forecast.", JSON, "sun</s>", "noon"))


REAL = {
    "meta-llama-Llama-3.1-8B-Instruct": "",
    "meta-llama-Llama-3.2-3B-Instruct": "",
    "mistralai-Mistral-Nemo-Instruct-2407": "[TOOL_CALLS]",
    "Mistral-Small-3.2-24B-Instruct-2506": "[TOOL_CALLS]",
    "mistralai-Ministral-3-14B-Reasoning-2512": "[TOOL_CALLS]",
    "Qwen-Qwen2.5-7B-Instruct": "<tool_call>",
    "Qwen-Qwen3-0.6B": "<tool_call>",
    "Qwen3-Coder": "<tool_call>",
    "Qwen3.5-4B": "<tool_call>",
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": "<tool_call>",
    "ibm-granite-granite-3.3-2B-Instruct": "<|tool_call|>",
    "ibm-granite-granite-4.0": "<tool_call>",
    "HuggingFaceTB-SmolLM3-3B": "<tool_call>",
    "microsoft-Phi-3.5-mini-instruct": "<tool_call>",
    "microsoft-Phi-4-mini-instruct": "<|tool_call|>",
    "google-gemma-2-2b-it": "<tool_call>",
    "google-gemma-4-31B-it": "<|tool_call>",
    "LFM2-8B-A1B": "<|tool_call_start|>",
    "LFM2.5-8B-A1B": "<|tool_call_start|>",
    "allenai-Olmo-3-7B-Instruct": "<function_calls>",
    "openai-gpt-oss-120b": HARMONY.opener,
}


@pytest.mark.parametrize(("name", "opener"), REAL.items(), ids=REAL)
def test_real_templates(exact, tmp_path, name, opener):
    """The files are named as in llama.cpp's models/templates."""
    path = Path(os.environ.get("CHAT_TEMPLATES", "missing"), f"{name}.jinja")
    if not path.is_file():
        pytest.skip(f"CHAT_TEMPLATES has no {path.name}")
    source = path.read_text(encoding="utf-8")
    model = with_template(exact, tmp_path, source, MARKERS.findall(source + opener))
    model.context, tokenizer = 20_000, model.tokenizer
    first = ToolCall("get-weather", {"city": 'São "P"', "days": 3})
    calls = [{"id": f"call_{n}", "function": call._asdict()} for n, call in enumerate((first, PARIS))]
    results = [{"role": "tool", "tool_call_id": f"call_{n}", "content": f"RESULT{n}"} for n in range(2)]
    history = [*ASK, {"role": "assistant", "content": None, "tool_calls": calls}, *results]
    request = model.prepare(history, tools=TOOLS).request
    shown = tokenizer.decode(request.prompt, specials=True)
    assert request.layout.format.opener == opener
    assert all(part in shown for part in ("The forecast.", "São", "12", "RESULT0", "RESULT1"))

    # What the template makes of an assistant's turn is what the model was trained to say.
    options, turn = make_options(tools=TOOLS), {"role": "assistant", "reasoning": "REASON", "tool_calls": calls[:1]}
    whole = ChatFormat(tokenizer).encode(checked_history([*ASK, turn, results[0]]), options)[0]
    asked = model.prepare(ASK, tools=TOOLS, thinking=True)
    before, after = (
        tokenizer.decode(ids, specials=True).rpartition("QUESTION")[2] for ids in (asked.request.prompt, whole)
    )
    said = after[len(os.path.commonprefix([before, after]).removesuffix("<t")) :]  # noqa: RUF071
    for end in (
        "<|eot_id|>",
        "<|im_end|>",
        "<|end_of_text|>",
        "<end_of_turn>",
        "<\uff5cend",
        "<|end|>\n",
        "<|end|><|tool",
    ):
        said = said.partition(end)[0]
    say(asked, "</think>" * (asked.request.layout.start == "reasoning" and "</think>" not in said) + said)
    assert (asked.tool_calls, asked.text, asked.reasoning) == ([first], "", "REASON" * ("REASON" in said))

    forced = babble(model.prepare(ASK, tools=TOOLS, tool_choice="get-weather", thinking=False), 0)
    jsonschema.validate(forced.tool_calls[0].arguments, WEATHER)
    continued = model.prepare([*ASK, {"role": "assistant", "content": "It is"}], continue_final_message=True)
    assert tokenizer.decode(continued.request.prompt).endswith("It is") and say(continued, " so.").text == " so."
