"""What a model's chat template can do, found by rendering small conversations, and prompts made with it."""

import json
import secrets
from dataclasses import replace
from functools import cached_property
from typing import Any

from olive_ext.errors import OliveExtError
from olive_ext.runtime import history as rewriting
from olive_ext.runtime.answer_parser import Layout
from olive_ext.runtime.call_formats import FORMATS, GEMMA_QUOTE, HARMONY, HERMES, MISTRAL, PHI, CallFormat
from olive_ext.runtime.history import History
from olive_ext.runtime.options import Options
from olive_ext.runtime.schemas import Schema, checked_tools
from olive_ext.runtime.tokenizer import Tokenizer

_THOUGHTS = {"<|channel>": ("<|channel>thought", "<channel|>"), "[THINK]": ("[THINK]", "[/THINK]")}
"""Gemma's and Mistral's, each under a token of their vocabularies."""
_THINK = "<think>", "</think>"
_ANALYSIS = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant"
_RESPONSE = "<response>", "</response>"
_INSTRUCTION = """You can call these functions:
{functions}
To call one, write <tool_call>{{"name": NAME, "arguments": {{...}}}}</tool_call>. If none is needed, just answer."""

_QUESTION = {"role": "user", "content": "?"}
_TOOLS = checked_tools([{"name": "probe", "description": "PROBED_TOOL"}])


def _exchange(count: int) -> History:
    calls = [{"id": f"probe000{n}", "name": "probe", "arguments": {"a": f"PROBED_CALL{n}"}} for n in range(count)]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "PROBED_RESULT"} for call in calls]
    return rewriting.checked_history(
        [_QUESTION, {"role": "assistant", "tool_calls": calls, "reasoning": "."}, *results]
    )


def _switches(options: Options, *, harmony: bool) -> dict[str, Any]:
    """Thinking, under the names that templates have for it. gpt-oss always thinks, if only a little."""
    effort, thinking = options.reasoning_effort, options.thinking
    thinking = effort != "none" if effort and thinking is None else thinking
    found: dict[str, Any] = {} if thinking is None else {"enable_thinking": thinking, "thinking": thinking}
    if harmony and (thinking is False or effort == "minimal"):
        effort = "low"
    return found | ({"reasoning_effort": effort} if effort else {}) | options.template_args


class ChatFormat:
    """Only the probes that a prompt needs are rendered, each in well under a millisecond."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._template = tokenizer, tokenizer.require_template()
        self._harmony = HARMONY.sign in self._sample
        usual = next((pair for token, pair in _THOUGHTS.items() if token in tokenizer.added), _THINK)
        self._thought = _ANALYSIS if self._harmony else usual

    def _probe(self, history: History, **variables: Any) -> str:
        """Empty if the template refuses."""
        try:
            return self._template.render(history, **variables)
        except OliveExtError:
            return ""

    @cached_property
    def _sample(self) -> str:
        return self._probe(_exchange(1), tools=_TOOLS)

    @cached_property
    def _thinking_samples(self) -> str:
        switched = (self._probe([_QUESTION], enable_thinking=on, thinking=on) for on in (True, False))
        return self._sample + "".join(switched)

    @cached_property
    def _own(self) -> CallFormat | None:
        """None if the template knows no tools, or writes calls in a way that cannot be read here."""
        if PHI.sign in self._probe([{"role": "system", "content": "", "tools": "[]"}, _QUESTION]):
            return PHI
        if "PROBED_TOOL" not in (listing := self._probe([_QUESTION], tools=_TOOLS)):
            return None
        shown = (form for form in FORMATS if form.sign in listing + self._sample)
        known = (form for form in FORMATS if form.opener in self._tokenizer.added and not self._shows_calls)
        return next(shown, None) or next(known, None)

    @cached_property
    def _shows_calls(self) -> bool:
        return "PROBED_CALL0" in self._sample

    @cached_property
    def _shows_several(self) -> bool:
        return "PROBED_CALL1" in self._probe(_exchange(2), tools=_TOOLS)

    @cached_property
    def _takes_system(self) -> bool:
        return "PROBED_SYSTEM" in self._probe([{"role": "system", "content": "PROBED_SYSTEM"}, _QUESTION])

    def _with_calls(self, history: History) -> History:
        own = self._own
        if own is None or not self._shows_calls:
            history = list(rewriting.with_calls_as_text(history, own or HERMES))
        elif own.opener == MISTRAL:
            history = list(rewriting.with_short_ids(history))
        elif not self._shows_several:
            history = list(rewriting.one_call_a_turn(history))
        return history if own and "PROBED_RESULT" in self._sample else rewriting.with_results_as_text(history)

    def _with_tools(self, history: History, tools: list[Schema]) -> tuple[History, list[Schema] | None]:
        """The conversation, and the tools that are left for the template to list."""
        functions = [json.dumps(tool["function"], ensure_ascii=False) for tool in tools]
        if self._own is None:
            text = _INSTRUCTION.format(functions="\n".join(functions))
            return rewriting.with_instruction(history, text, as_system=self._takes_system), None
        if self._own is PHI:
            first, *rest = rewriting.with_instruction(history, "You have some tools.", as_system=True)
            return [first | {"tools": f"[{', '.join(functions)}]"}, *rest], None
        return history, tools

    def _render(self, history: History, tools: list[Schema], variables: dict[str, Any], *, continues: bool) -> str:
        if any("tool_calls" in message or message["role"] == "tool" for message in history):
            history = self._with_calls(history)
        if tools:
            history, variables["tools"] = self._with_tools(history, tools)
        if not continues:
            text, (opener, closer) = self._template.render(history, **variables), self._thought
            always_thinks = variables.get("enable_thinking") is False and text.rstrip().endswith(opener)
            return f"{text.rstrip()}\n\n{closer}\n\n" if always_thinks else text
        end, last = secrets.token_hex(12), history[-1]
        history = [*history[:-1], last | {"content": last["content"] + end}]
        text, found, _ = self._template.render(history, **variables | {"add_generation_prompt": False}).partition(end)
        if not found:
            raise OliveExtError("The model's chat template leaves out the last message, so it cannot be continued.")
        return text

    def _layout(self, prompt: str, last: str | None, options: Options, variables: dict[str, Any]) -> Layout:
        """`last` is the message that is continued."""
        (opener, closer), end, form = self._thought, prompt.rstrip(), HARMONY if self._harmony else HERMES
        form = self._own or form if options.offered else form
        in_thought = end.endswith(opener) if last is None else opener in last and closer not in last
        is_off = variables.get("enable_thinking") is False or end.endswith(closer)
        may_think = self._harmony or (not is_off and opener in self._thinking_samples)
        is_named = options.tool_choice not in ("auto", "required", "none")
        # A model that has not learnt to call tools does not know when to stop, either.
        one_call = is_named or not options.parallel_tool_calls or bool(options.forced and not self._own)
        layout = Layout(
            self._thought,
            "reasoning" if in_thought else "fresh" if last is None else "text",
            may_think,
            form,
            {name: function["parameters"] for name, function in options.offered.items()},
            one_call=one_call,
            bare_calls=not (options.is_constrained and form.opener),
        )
        if variables.get("thinking") and _RESPONSE[0] in self._thinking_samples and not options.has_form:
            layout = replace(layout, wrappers=_RESPONSE)
        seen = opener + closer + (form.opener + form.closer + form.head + GEMMA_QUOTE) * bool(options.offered)
        seen += form.head * self._harmony
        return replace(
            layout, markers={token: name for name, token in self._tokenizer.specials.items() if name in seen}
        )

    def encode(self, history: History, options: Options) -> tuple[list[int], Layout]:
        continues, variables = options.continue_final_message, _switches(options, harmony=self._harmony)
        if continues and (history[-1]["role"] != "assistant" or "tool_calls" in history[-1]):
            raise OliveExtError("Only a last message of the assistant's, without tool calls, can be continued.")
        tools = options.tools if options.offered else []
        tokens, text = self._tokenizer.encode_rendered(
            lambda *safe: self._render(*safe, continues=continues), history, tools, variables
        )
        return tokens, self._layout(text, history[-1]["content"] if continues else None, options, variables)
