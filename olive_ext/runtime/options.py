"""How one answer is to be generated."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from olive_ext.common.documents import describe_invalid, listed
from olive_ext.common.units import KIB
from olive_ext.errors import OliveExtError, nearest
from olive_ext.runtime.schemas import MAX_TOOLS, bounded, checked_schema, checked_tools

Count = Annotated[int, Field(ge=1)]
TokenId = Annotated[int, Field(ge=0)]
TokenIds = Annotated[list[TokenId], Field(max_length=1024, fail_fast=True)]
Temperature = Annotated[float, Field(ge=0, le=100)]
TopK = Annotated[int, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Repetition = Annotated[float, Field(ge=0.01, le=100)]
Penalty = Annotated[float, Field(ge=-100, le=100)]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**64)]
Alternatives = Annotated[int, Field(ge=0, le=20)]
Biases = Annotated[dict[TokenId, Penalty], Field(max_length=1024)]
Words = Annotated[
    list[Annotated[str, Field(max_length=256)]],
    Field(max_length=256),
    BeforeValidator(listed),
    AfterValidator(lambda words: [word for word in words if word]),
]
Grammar = Annotated[str, Field(min_length=1, max_length=64 * KIB)]
Tools = Annotated[list[dict[str, Any]], Field(max_length=MAX_TOOLS, fail_fast=True), AfterValidator(checked_tools)]
Document = Annotated[dict[str, Any], AfterValidator(bounded)]

FORMS = ("json_schema", "regex", "choices", "grammar")
FOR_CHATS = ("tools", "thinking", "reasoning_effort", "template_args", "continue_final_message")
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "typical_p")


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    max_tokens: Annotated[int, Field(ge=0)] | None = None
    min_tokens: Annotated[int, Field(ge=0)] = 0
    temperature: Temperature | None = None
    """0 is greedy, and so is leaving it out without setting a filter such as `top_k`."""
    top_k: TopK = 0
    top_p: Share = 1
    min_p: Share = 0
    typical_p: Share = 1
    repetition_penalty: Repetition = 1
    repetition_window: Annotated[int, Field(ge=0)] | None = None
    """How many of the last tokens the repetition penalty looks at."""
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: Biases = {}
    allowed_ids: TokenIds = []
    seed: Seed | None = None
    stop_words: Words = []
    keep_stop_word: bool = False
    bad_words: Words = []
    end_ids: TokenIds | None = None
    """In place of the model's own."""
    stop_ids: TokenIds = []
    """Beside them."""
    keep_special_tokens: bool = False
    start_token: bool = True
    """Whether a raw text gets the token that the model puts before a text, if it has one."""
    keep_last: Count | None = None
    """Cuts the prompt to that many tokens."""
    log_probs: bool = False
    top_log_probs: Alternatives = 0
    prompt_log_probs: bool = False

    json_schema: Annotated[dict[str, Any], AfterValidator(checked_schema)] | None = None
    regex: Grammar | None = None
    choices: Annotated[list[str], Field(min_length=1, fail_fast=True), AfterValidator(bounded)] | None = None
    grammar: Grammar | None = None

    tools: Tools = []
    tool_choice: str | dict[Literal["name"], str] = "auto"
    """auto, none, required, or a tool's name, alone or under the key `name`."""
    parallel_tool_calls: bool = True
    thinking: bool | None = None
    reasoning_effort: Annotated[str, Field(max_length=32)] | None = None
    template_args: Document = {}
    continue_final_message: bool = False

    @property
    def filters(self) -> bool:
        return bool(self.top_k or self.min_p) or min(self.top_p, self.typical_p) < 1

    @property
    def has_form(self) -> bool:
        return any(getattr(self, name) is not None for name in FORMS)

    @property
    def offered(self) -> dict[str, dict[str, Any]]:
        """The functions that the model is told of."""
        return {} if self.tool_choice == "none" else {tool["function"]["name"]: tool["function"] for tool in self.tools}

    @property
    def forced(self) -> list[str]:
        """The tools among which the model has to choose."""
        choice = self.tool_choice
        if isinstance(choice, dict):
            return list(choice.values())
        return [] if choice in ("auto", "none") else list(self.offered) if choice == "required" else [choice]

    @property
    def is_fixed(self) -> bool:
        """Whether only a grammar says where the answer ends."""
        return self.has_form or bool(self.forced)

    @property
    def is_constrained(self) -> bool:
        return self.is_fixed or any(function.get("strict") for function in self.offered.values())

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if len(forms := [name for name in FORMS if getattr(self, name) is not None]) > 1:
            raise ValueError(f"both '{forms[0]}' and '{forms[1]}': an answer has one form")
        if self.max_tokens == 0 and not self.prompt_log_probs:
            raise ValueError("'max_tokens': it can be 0 only where the prompt is scored")
        if self.tool_choice == "required" and not self.tools:
            raise ValueError("'tool_choice': a call is required, and there are no 'tools'")
        offered = self.offered
        if unknown := [name[:128] for name in self.forced if name not in offered]:
            raise ValueError(f"'tool_choice': there is no tool {unknown[0]!r}")
        if taken := self.template_args.keys() & {"self", "messages", "tools"}:
            raise ValueError(f"the template argument '{min(taken)}': that name is taken")
        return self


def make_options(**given: Any) -> Options:
    """None stands for an option that is left out."""
    for name in given:
        if name not in Options.model_fields:
            raise OliveExtError(f"There is no generation option '{name}'.{nearest(name, Options.model_fields)}")
    try:
        return Options(**{name: value for name, value in given.items() if value is not None})
    except ValidationError as error:
        raise OliveExtError(f"Cannot honour {describe_invalid(error):.600}.") from None


def sampling_defaults(config: Mapping[str, Any], name: str) -> dict[str, Any]:
    """What a generation_config.json recommends."""
    found = {key: config[key] for key in (*_SAMPLING, "repetition_penalty") if config.get(key) is not None}
    if config.get("do_sample") is False:
        found = {key: value for key, value in found.items() if key not in _SAMPLING} | {"temperature": 0}
    elif config.get("do_sample"):
        found.setdefault("temperature", 1)
    if found.get("top_k") == -1:  # vLLM's way to turn it off
        del found["top_k"]
    try:
        return make_options(**found).model_dump(include=set(found))
    except OliveExtError as error:
        raise OliveExtError(f"{name}: {error}") from None


def with_defaults(options: Options, defaults: Mapping[str, Any]) -> Options:
    missing = {name: value for name, value in defaults.items() if name not in options.model_fields_set}
    if options.filters and missing.get("temperature") == 0:  # whoever sets a filter wants to sample
        del missing["temperature"]
    return options.model_copy(update=missing)
