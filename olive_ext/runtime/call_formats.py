"""How each family of models frames its tool calls."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class CallFormat:
    """Calls are read in any notation. They are forced, or written for a template that cannot, with JSON arguments."""

    sign: str
    """What a conversation with a call holds, once a template of this family has rendered it."""
    opener: str
    """Empty if an answer that is a call simply begins with it."""
    closer: str = ""
    """Empty if the calls run to the answer's end."""
    first: str = ""
    between: str | None = ", "
    """None if a turn has one call."""
    last: str = ""
    head: str = '{"name": "NAME", "arguments": '
    tail: str = "}"
    end_token: str = ""
    """One that ends a turn of calls, and that a model's configs may not list."""

    def write(self, calls: Sequence[ToolCall]) -> str:
        written = (
            self.head.replace("NAME", name) + json.dumps(arguments, ensure_ascii=False) + self.tail
            for name, arguments in calls
        )
        return self.opener + self.first + (self.between or "").join(written) + self.last + self.closer


HERMES = CallFormat("<tool_call>", "<tool_call>", "</tool_call>", "\n", "\n</tool_call>\n<tool_call>\n", "\n")
"""Qwen, Granite 4 and SmolLM. It is also taught to a model whose template knows no tools."""
HARMONY = CallFormat(
    "<|channel|>commentary",
    "<|channel|>commentary to=functions.",
    between=None,
    head="NAME <|constrain|>json<|message|>",
    tail="",
    end_token="<|call|>",
)
PHI = CallFormat("<|/tool|>", "<|tool_call|>", "<|/tool_call|>", first="[", last="]")
MISTRAL = "[TOOL_CALLS]"
GEMMA_QUOTE = '<|"|>'
FORMATS = (
    HARMONY,
    PHI,
    CallFormat(  # Gemma 4
        "<|tool_call>",
        "<|tool_call>",
        "<tool_call|>",
        between="<tool_call|><|tool_call>",
        head="call:NAME",
        tail="",
        end_token="<|tool_response>",
    ),
    CallFormat(
        "[CALL_ID]", MISTRAL, between=MISTRAL, head="NAME[CALL_ID]a1b2c3d4e[ARGS]", tail=""
    ),  # Mistral Small 3.2
    CallFormat("[ARGS]", MISTRAL, between=MISTRAL, head="NAME[ARGS]", tail=""),  # Ministral 3
    CallFormat(MISTRAL, MISTRAL, first="[", last="]"),
    CallFormat("<function_calls>", "<function_calls>", "</function_calls>", between="\n"),  # OLMo 3
    CallFormat("<|tool_call_start|>", "<|tool_call_start|>", "<|tool_call_end|>", first="[", last="]"),  # LFM2
    CallFormat("<|tool_call|>", "<|tool_call|>", first="[", last="]"),  # Granite 3
    HERMES,
    CallFormat(  # Llama 3
        "ipython<|end_header_id|>", "", between="; ", head='{"name": "NAME", "parameters": ', end_token="<|eom_id|>"
    ),
)
