"""How one answer is to be generated."""

from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from olive_ext.common.documents import describe_invalid, listed
from olive_ext.errors import OliveExtError, nearest

Count = Annotated[int, Field(ge=1)]
TokenId = Annotated[int, Field(ge=0)]
Temperature = Annotated[float, Field(ge=0, le=100)]
TopK = Annotated[int, Field(ge=0)]
TopP = Annotated[float, Field(ge=0, le=1)]
Repetition = Annotated[float, Field(ge=0.01, le=100)]
Penalty = Annotated[float, Field(ge=-100, le=100)]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**64)]
Biases = Annotated[dict[TokenId, Penalty], Field(max_length=1024)]
Words = Annotated[
    list[Annotated[str, Field(max_length=256)]],
    Field(max_length=256),
    BeforeValidator(listed),
    AfterValidator(lambda words: [word for word in words if word]),
]


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    max_tokens: Count | None = None
    min_tokens: Annotated[int, Field(ge=0)] = 0
    temperature: Temperature | None = None
    """0 is greedy, and so is leaving it out without setting `top_k` or `top_p`."""
    top_k: TopK = 0
    top_p: TopP = 1
    repetition_penalty: Repetition = 1
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: Biases = {}
    seed: Seed | None = None
    stop_words: Words = []
    keep_stop_word: bool = False
    bad_words: Words = []
    end_ids: list[TokenId] | None = None
    """In place of the model's own."""
    log_probs: bool = False


def make_options(**given: Any) -> Options:
    """None stands for an option that is left out."""
    for name in given:
        if name not in Options.model_fields:
            raise OliveExtError(f"There is no generation option '{name}'.{nearest(name, Options.model_fields)}")
    try:
        return Options(**{name: value for name, value in given.items() if value is not None})
    except ValidationError as error:
        raise OliveExtError(f"Cannot honour {describe_invalid(error)}.") from None
