"""A conversation in OpenAI's form, and the ways to rewrite it for a template that lacks something."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from olive_ext.common.units import MIB
from olive_ext.errors import OliveExtError
from olive_ext.runtime.call_formats import CallFormat, ToolCall
from olive_ext.runtime.schemas import bounded

History = list[dict[str, Any]]
_FORM = "A prompt is a text, a list of token ids, or a list of messages with a role and a content."


def _call(given: Any) -> dict[str, Any]:
    given = given._asdict() if isinstance(given, ToolCall) else given
    function = given.get("function", given) if isinstance(given, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(name := function.get("name"), str):
        raise OliveExtError("Each of a message's 'tool_calls' needs a 'function' with a 'name'.")
    arguments = function.get("arguments") or {}
    with suppress(ValueError, RecursionError):
        arguments = bounded(json.loads(arguments) if isinstance(arguments, str) else arguments, 4 * MIB)
        if isinstance(arguments, dict):
            return {
                "id": str(given.get("id") or name),
                "type": "function",
                "function": {"name": name, "arguments": arguments},
            }
    raise OliveExtError(f"The arguments of the earlier call of '{name:.128}' must be a JSON object.")


def checked_history(messages: Sequence[Any]) -> History:
    """With arguments as objects, and each thing under all the names by which templates look for it."""
    history: History = []
    names: dict[str, str] = {}
    for given in messages:
        if not isinstance(given, Mapping):
            raise OliveExtError(_FORM)
        message = {key: value for key, value in given.items() if value is not None}
        if calls := list(map(_call, message.pop("tool_calls", ()))):
            message = {"content": "", **message, "tool_calls": calls}
            names |= {call["id"]: call["function"]["name"] for call in calls}
        if not all(isinstance(message.get(key), str) for key in ("role", "content")):
            raise OliveExtError(_FORM)
        if message["role"] == "tool":
            message["tool_call_id"] = str(message.get("tool_call_id") or message.get("name", ""))
            message.setdefault("name", names.get(message["tool_call_id"], ""))
        if reasoning := message.get("reasoning_content") or message.get("reasoning"):
            message["reasoning_content"] = reasoning
            if not (calls and message["content"]):  # gpt-oss takes such a content for the reasoning
                message.setdefault("thinking", reasoning)
        history.append(message)
    return history


def characters(value: Any) -> int:
    if isinstance(value, dict):
        value = [inner for key, inner in value.items() if key != "role"]
    return sum(map(characters, value)) if isinstance(value, list) else len(value) if isinstance(value, str) else 0


def with_short_ids(history: History) -> Iterator[dict[str, Any]]:
    """Mistral's templates insist on nine letters or digits."""

    def short(identity: str) -> str:
        fits = len(identity) == 9 and identity.isalnum()
        return identity if fits else hashlib.sha256(identity.encode(errors="replace")).hexdigest()[:9]

    for message in history:
        if "tool_calls" in message:
            message = message | {"tool_calls": [call | {"id": short(call["id"])} for call in message["tool_calls"]]}
        yield message | {"tool_call_id": short(message["tool_call_id"])} if message["role"] == "tool" else message


def one_call_a_turn(history: History) -> Iterator[dict[str, Any]]:
    """Each further call of a turn comes just before its result."""
    later: dict[str, Any] = {}
    for message in history:
        if calls := message.get("tool_calls"):
            turn = message | {"tool_calls": calls[:1]}
            later = {call["id"]: {"role": "assistant", "content": "", "tool_calls": [call]} for call in calls[1:]}
            yield turn
        else:
            if message["role"] == "tool" and message["tool_call_id"] in later:
                yield later.pop(message["tool_call_id"])
            yield message


def with_calls_as_text(history: History, form: CallFormat) -> Iterator[dict[str, Any]]:
    for message in map(dict, history):
        if calls := [ToolCall(**call["function"]) for call in message.pop("tool_calls", ())]:
            message["content"] = "\n".join(filter(None, (message["content"], form.write(calls))))
        yield message


def with_results_as_text(history: History) -> History:
    """They become one turn of the user's, together with what the user says next, since roles may have to alternate."""
    turns: list[tuple[dict[str, Any], list[str]]] = []
    joins = False
    for message in history:
        is_result = message["role"] == "tool"
        if is_result:
            message = {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
        if joins and message["role"] == "user":
            turns[-1][1].append(message["content"])
        else:
            turns.append((message, [message["content"]]))
        joins = is_result
    return [message | {"content": "\n".join(texts)} for message, texts in turns]


def with_instruction(history: History, text: str, *, as_system: bool) -> History:
    first, *rest = history
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{text}".strip()}, *rest]
    if as_system:
        return [{"role": "system", "content": text}, *history]
    return [first | {"content": f"{text}\n\n{first['content']}"}, *rest]
