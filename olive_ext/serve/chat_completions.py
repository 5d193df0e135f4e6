"""The fields and the reply of /v1/chat/completions."""

# ruff: noqa: RUF012  (pydantic copies defaults)

import json
import secrets
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, Field

from olive_ext.runtime import options
from olive_ext.runtime.call_formats import ToolCall
from olive_ext.runtime.generation import Generation
from olive_ext.runtime.model import Model
from olive_ext.serve.choices import Reply, Span
from olive_ext.serve.fields import BadField
from olive_ext.serve.sampling_fields import SamplingFields

MAX_MESSAGES = 10_000


def plain_text(content: Any) -> Any:
    if not isinstance(content, list):
        return "" if content is None else content
    texts = [part.get("text", part.get("refusal")) if isinstance(part, dict) else part for part in content]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError("only parts of the type 'text' can be read")
    return "".join(map(str, texts))


class _Message(BaseModel):
    """Clients send an earlier answer back with fields of their own, which no template reads."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str, BeforeValidator(plain_text)] = ""
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    tool_call_id: str | None = None


def _switch(given: Any) -> Any:
    return given.get("type") != "disabled" if isinstance(given, dict) else given


def _tool_name(tool: Any) -> str:
    name = tool.get("function", tool) if isinstance(tool, dict) else None
    if not isinstance(name, dict) or not isinstance(name.get("name"), str):
        raise BadField(
            '\'tool_choice\' names a tool as {"type": "function", "function": {"name": NAME}}.', "tool_choice"
        )
    return name["name"]


class ChatCompletion(SamplingFields):
    aliases: ClassVar[dict[str, str]] = SamplingFields.aliases | {"enable_thinking": "thinking"}
    inert: ClassVar[frozenset[str]] = SamplingFields.inert | {"mm_processor_kwargs", "verbosity"}
    idle: ClassVar[dict[str, tuple[Any, ...]]] = SamplingFields.idle | {
        **dict.fromkeys(("chat_template", "audio", "web_search_options"), ()),
        **dict.fromkeys(("thinking_budget_tokens", "thinking_token_budget"), (-1,)),
        **{"functions": ([],), "function_call": ("none", "auto"), "modalities": (["text"],)},
        **{"add_special_tokens": (False,), "reasoning_format": ("auto", "deepseek"), "parse_tool_calls": (True,)},
    }

    messages: list[_Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    tools: options.Tools = []
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    thinking: Annotated[bool | None, BeforeValidator(_switch)] = None
    reasoning_effort: str | None = None
    reasoning: dict[str, Any] = {}
    include_reasoning: bool = True
    chat_template_kwargs: options.Document = {}
    documents: list[dict[str, Any]] = []
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    logprobs: bool = False
    top_logprobs: options.Alternatives = 0

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs or self.top_logprobs else None

    def history(self) -> list[dict[str, Any]]:
        return [
            message.model_dump(exclude_none=True) | {"role": message.role.replace("developer", "system")}
            for message in self.messages
        ]

    def _tool_options(self) -> dict[str, Any]:
        choice = self.tool_choice
        if isinstance(choice, str):
            return {"tools": self.tools, "tool_choice": choice, "parallel_tool_calls": self.parallel_tool_calls}
        if choice.get("type") != "allowed_tools":
            return {"tools": self.tools, "tool_choice": {"name": _tool_name(choice)}}
        allowed = choice.get("allowed_tools", choice)
        if not isinstance(allowed, dict) or not isinstance(allowed.get("tools"), list):
            raise BadField("A 'tool_choice' of the type allowed_tools needs a 'mode' and 'tools'.", "tool_choice")
        names = set(map(_tool_name, allowed["tools"]))
        tools = [tool for tool in self.tools if _tool_name(tool) in names]
        return {"tools": tools, "tool_choice": allowed.get("mode"), "parallel_tool_calls": self.parallel_tool_calls}

    def prompt_options(self) -> dict[str, Any]:
        """Those that decide the prompt."""
        variables = {"documents": self.documents} if self.documents else {}
        return self._tool_options() | {
            "thinking": self.reasoning.get("enabled", self.thinking),
            "reasoning_effort": self.reasoning_effort or self.reasoning.get("effort"),
            "template_args": {
                "add_generation_prompt": self.add_generation_prompt,
                **variables,
                **self.chat_template_kwargs,
            },
            "continue_final_message": self.continue_final_message,
        }

    def prepare(self, model: Model) -> list[Generation]:
        return self.answers(model, self.history(), model.context, **self.prompt_options())


def call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


def function_of(call: ToolCall) -> dict[str, str]:
    return {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}


class ChatReply(Reply):
    id_prefix, kinds = "chatcmpl", ("chat.completion", "chat.completion.chunk")
    fields: ChatCompletion

    def __init__(self, fields: ChatCompletion, generations: Sequence[Generation], model: str) -> None:
        super().__init__(fields, generations, model)
        self._calls = [0] * len(generations)

    def opening(self) -> Iterator[dict[str, Any]]:
        for number in range(len(self.generations)):
            yield {
                "index": number,
                "delta": {"role": "assistant", "content": ""},
                "logprobs": None,
                "finish_reason": None,
            }

    def content(self, span: Span) -> dict[str, Any]:
        fields, generation = self.fields, self.generations[span.number]
        pieces, last = generation.pieces[span.start : span.stop], fields.messages[-1]
        echoed = last.content if fields.echo and last.role == "assistant" and not span.start else ""
        text, reasoning = echoed + "".join(one.text for one in pieces), "".join(one.reasoning for one in pieces)
        calls: list[dict[str, Any]] = []
        for call in (call for piece in pieces for call in piece.calls):
            place = {"index": self._calls[span.number]} if fields.stream else {}
            calls.append({**place, "id": call_id(), "type": "function", "function": function_of(call)})
            self._calls[span.number] += 1
        reasoning *= fields.include_reasoning
        parts = {"content": text, "reasoning_content": reasoning, "reasoning": reasoning, "tool_calls": calls}
        found: dict[str, Any] = {name: part for name, part in parts.items() if part}
        found = (
            {"delta": found}
            if fields.stream
            else {"message": {"role": "assistant", "content": None if calls else ""} | found}
        )
        if fields.alternatives is not None:
            found["logprobs"] = {
                "content": self.log_probs(generation, fields.alternatives).for_chat(span.start, span.stop)
            }
        return found
