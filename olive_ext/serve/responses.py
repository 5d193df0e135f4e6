"""/v1/responses, as a chat in other words. Nothing is stored, so each request brings its whole conversation."""

# ruff: noqa: RUF012  (pydantic copies defaults)

import secrets
import time
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, Field

from olive_ext.runtime.generation import Generation
from olive_ext.serve.chat_completions import MAX_MESSAGES, ChatCompletion, call_id, function_of, plain_text
from olive_ext.serve.choices import Span, reasoning_tokens
from olive_ext.serve.fields import OpenAiFields
from olive_ext.serve.log_probs import LogProbs

Event = dict[str, Any]
Text = Annotated[str, BeforeValidator(plain_text)]


class _Item(BaseModel):
    type: Literal["message", "reasoning", "function_call", "function_call_output"] = "message"
    role: str | None = None
    content: Text = ""
    summary: Text = ""
    call_id: str = ""
    name: str | None = None
    arguments: str = ""
    output: Text = ""


class _TextOptions(BaseModel):
    format: dict[str, Any] = {"type": "text"}


def _items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


class ResponseFields(OpenAiFields):
    """Those that a chat lacks. The others keep their meaning."""

    idle: ClassVar[dict[str, tuple[Any, ...]]] = {
        **dict.fromkeys(("previous_response_id", "conversation", "prompt"), ()),
        **{"background": (False,), "context_management": ([],), "truncation": ("disabled", "auto")},
    }

    input: Annotated[list[_Item], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True), BeforeValidator(_items)]
    instructions: str | None = None
    max_output_tokens: int | None = None
    max_tool_calls: int | None = None
    """It counts only built-in tools, of which there are none."""
    text: _TextOptions = _TextOptions()
    include: list[str] = []

    def _messages(self) -> list[dict[str, Any]]:
        """Reasoning, text and calls that follow each other are one turn of the assistant's."""
        messages: list[dict[str, Any]] = [{"role": "system", "content": self.instructions}] * bool(self.instructions)
        for item in self.input:
            last = messages[-1] if messages else {}
            if item.type == "function_call_output":
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": item.output})
            elif item.role in ("system", "developer") and len(messages) == 1 and last["role"] == "system":
                last["content"] += f"\n\n{item.content}"
            elif item.type == "message" and item.role != "assistant":
                messages.append({"role": item.role, "content": item.content})
            else:
                if last.get("role") != "assistant" or (item.type != "function_call" and last["content"]):
                    messages.append(last := {"role": "assistant", "content": "", "tool_calls": []})
                if item.type == "function_call":
                    last["tool_calls"].append({"id": item.call_id, "name": item.name, "arguments": item.arguments})
                else:
                    last["content" if item.type == "message" else "reasoning_content"] = item.content or item.summary
        return messages

    @classmethod
    def with_chat(cls, given: dict[str, Any]) -> tuple["ResponseFields", ChatCompletion]:
        ours = {*cls.model_fields, *cls.idle} - {"model"}
        fields = cls.of({name: value for name, value in given.items() if name in ours})
        said: dict[str, Any] = {"messages": fields._messages(), "max_tokens": fields.max_output_tokens, "n": 1}
        said |= {"response_format": fields.text.format, "logprobs": "message.output_text.logprobs" in fields.include}
        return fields, ChatCompletion.of({name: value for name, value in given.items() if name not in ours} | said)


class ResponseWriter:
    """Builds the response, and gives the events that tell a stream's reader how."""

    def __init__(self, fields: ResponseFields, chat: ChatCompletion, generation: Generation, model: str) -> None:
        self._chat, self._generation, self._sent = chat, generation, 0
        self._item: dict[str, Any] | None = None
        self._texts: list[str] = []
        self._log_probs: list[dict[str, Any]] = []
        self.document: dict[str, Any] = {
            **{"id": f"resp_{secrets.token_hex(12)}", "object": "response", "created_at": int(time.time())},
            **{"model": model, "status": "in_progress", "output": [], "error": None, "incomplete_details": None},
            **fields.model_dump(include={"instructions", "max_output_tokens", "text"}),
            **chat.model_dump(include={"tool_choice", "parallel_tool_calls", "temperature", "top_p"}),
            **{"tools": [{"type": "function", "strict": False, **tool["function"]} for tool in chat.tools]},
            **{"store": False, "usage": None},
        }

    def _event(self, kind: str, **content: Any) -> Event:
        self._sent += 1
        return {"type": f"response.{kind}", "sequence_number": self._sent - 1, **content}

    def _about_item(self, kind: str, **content: Any) -> Event:
        output = self.document["output"]
        about = {"item": output[-1]} if kind.startswith("output_item") else {"item_id": output[-1]["id"]}
        return self._event(kind, output_index=len(output) - 1, **about, **content)

    def _open(self, prefix: str, **item: Any) -> Iterator[Event]:
        yield from self._close("completed")
        self.document["output"].append({"id": f"{prefix}_{secrets.token_hex(12)}", "status": "in_progress", **item})
        yield self._about_item("output_item.added")

    def _part(self, text: str) -> dict[str, Any]:
        if self._item and self._item["type"] == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": self._log_probs if text else []}

    def _close(self, status: str) -> Iterator[Event]:
        if item := self._item:
            part = self._part("".join(self._texts))
            item |= {"content": [part], "status": status}
            self._item, self._texts, self._log_probs = None, [], []
            said = {name: part[name] for name in ("text", "logprobs") if name in part}
            yield self._about_item(f"{part['type']}.done", content_index=0, **said)
            yield self._about_item("content_part.done", content_index=0, part=part)
            yield self._about_item("output_item.done")

    def _write(self, kind: str, text: str, **more: Any) -> Iterator[Event]:
        if self._item is None or self._item["type"] != kind:
            own: dict[str, Any] = {"role": "assistant"} if kind == "message" else {"summary": []}
            yield from self._open("msg" if kind == "message" else "rs", type=kind, content=[], **own)
            self._item = self.document["output"][-1]
            yield self._about_item("content_part.added", content_index=0, part=self._part(""))
        self._texts.append(text)
        self._log_probs += more.get("logprobs", ())
        yield self._about_item(f"{self._part('')['type']}.delta", content_index=0, delta=text, **more)

    def opening(self) -> Iterator[Event]:
        yield from (self._event(kind, response=self.document) for kind in ("created", "in_progress"))

    def events(self, span: Span) -> Iterator[Event]:
        """Each must be sent before the next is asked for, since they show the response as it grows."""
        chat, generation = self._chat, self._generation
        for text, reasoning, calls in generation.pieces[span.start : span.stop]:
            if reasoning and chat.include_reasoning:
                yield from self._write("reasoning", reasoning)
            if text:
                scores = LogProbs(generation, chat.alternatives or 0).for_chat(span.start, span.stop)
                yield from self._write("message", text, logprobs=scores)
            for function in map(function_of, calls):
                yield from self._open("fc", type="function_call", call_id=call_id(), **function | {"arguments": ""})
                yield self._about_item("function_call_arguments.delta", delta=function["arguments"])
                self.document["output"][-1] |= function | {"status": "completed"}
                yield self._about_item("function_call_arguments.done", **function)
                yield self._about_item("output_item.done")
        if span.last:
            yield from self._ending()

    def _ending(self) -> Iterator[Event]:
        generation = self._generation
        status = "incomplete" if generation.finish_reason == "length" else "completed"
        yield from self._close(status)
        self.document |= {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "usage": {
                "input_tokens": generation.prompt_tokens,
                "input_tokens_details": {"cached_tokens": generation.reused_tokens, "cache_write_tokens": 0},
                "output_tokens": len(generation.pieces),
                "output_tokens_details": {"reasoning_tokens": reasoning_tokens(generation)},
                "total_tokens": len(generation.sequence),
            },
        }
        yield self._event(status, response=self.document)

    def failure(self, error: Exception) -> Event:
        self.document |= {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
        return self._event("failed", response=self.document)
