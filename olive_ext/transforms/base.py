"""What the transforms share: the model between passes, the planning context and the common options."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any, ClassVar

import onnx_ir as ir
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, ValidationError, field_validator

from olive_ext.checkpoints.checkpoint import Checkpoint
from olive_ext.common.documents import Size, describe_invalid, parse_json
from olive_ext.errors import OliveExtError, nearest
from olive_ext.formats.companions import Companion
from olive_ext.formats.configs import GENERATION_CONFIG
from olive_ext.formats.derive import derive_spec
from olive_ext.formats.spec import GENAI_CONFIG, STAGES, ModelSpec
from olive_ext.graph.genai import recorded_decoder
from olive_ext.providers.table import Provider
from olive_ext.weights.blob import Blob
from olive_ext.weights.compare import Comparer
from olive_ext.weights.onnx_writer import Storage
from olive_ext.weights.skeleton import SMALL_TENSOR, Skeleton, weights_of

SINGLE = "model"


@dataclass
class LazyModel:
    """An ONNX model, or several components, whose weights are still recipes."""

    graphs: dict[str, ir.Model]
    companions: dict[str, Companion]
    attributes: dict[str, Any]
    """Olive's `model_attributes`: the source's config, for stock passes and for defaults."""

    @property
    def weight_bytes(self) -> int:
        return sum(r.nbytes for r in {weight.recipe for model in self.graphs.values() for weight in weights_of(model)})

    def _config(self, name: str) -> dict[str, Any]:
        content = self.companions[name].content if name in self.companions else None
        return parse_json(content, name) if content else {}

    def spec(self, provider: Provider, skeletons: Mapping[str, Skeleton] | None = None) -> ModelSpec:
        """`skeletons` saves making them again."""
        skeletons = skeletons or {f"{name}.onnx": Skeleton.of(graph) for name, graph in self.graphs.items()}
        section = recorded_decoder(next(iter(self.graphs.values()))) or self._config(GENAI_CONFIG).get("model")
        return derive_spec(
            {name: skeleton.proto for name, skeleton in skeletons.items()},
            section if isinstance(section, dict) else {},
            [self.attributes, self._config(GENERATION_CONFIG)],
            provider.kind,
            staged=STAGES in self.companions,
        )


@dataclass
class Context:
    provider: Provider
    comparer: Comparer
    notes: list[str] = field(default_factory=list)
    """What the transforms have to tell the user."""
    work: Path | None = None
    """A folder for long work, which a rerun after a kill gets again. None while only sizes are wanted."""
    memory: int = 0
    disk: int = 0
    """What such work will need, beside the result."""
    seconds: float = 0.0
    """About how long it will take on this machine's processor, if that is more than a moment."""
    files: list[Blob] = field(default_factory=list)
    """What the transforms read beside the model."""


class Transform(BaseModel):
    """A pass's options, and what it does with them. It edits graphs and recipes, and writes nothing."""

    model_config = ConfigDict(extra="forbid", frozen=True, protected_namespaces=())

    twin_of: ClassVar[str]
    cannot_honour: ClassVar[dict[str, str]] = {}
    """The stock pass's options that this one lacks, each with the reason."""

    save_as_external_data: bool = Field(
        default=True, description="False keeps the weights in the .onnx file, if under 2 GiB."
    )
    all_tensors_to_one_file: bool = Field(default=True, description="False writes a data file for each tensor.")
    external_data_name: str | None = Field(
        default=None, description="The data file's name, instead of one with a digest."
    )
    size_threshold: NonNegativeInt = Field(
        default=SMALL_TENSOR, description="Weights under this many bytes stay inline."
    )
    convert_attribute: bool = Field(default=True, description="Large constants always become weights, at either value.")
    max_memory: Size | None = Field(default=None, description="A bound on the run's resident memory, such as 400MiB.")
    threads: PositiveInt | None = Field(
        default=None, description="The most threads to write with. By default, all cores."
    )

    @field_validator("external_data_name")
    @classmethod
    def _plain_name(cls, name: str | None) -> str | None:
        if name is not None and (
            PureWindowsPath(name).name != name or name.startswith(".") or name.endswith((".onnx", ".json")) or not name
        ):
            raise ValueError("must be a plain file name that is not a graph's or a config's, such as model.onnx.data")
        return name

    @classmethod
    def spelled_out(cls, options: dict[str, Any]) -> dict[str, Any]:
        """The options by their field names, for a stock pass that has other spellings."""
        return options

    @property
    def storage(self) -> Storage:
        return Storage(
            self.save_as_external_data, self.all_tensors_to_one_file, self.external_data_name, self.size_threshold
        )

    def identity(self) -> dict[str, Any]:
        """The options on which the result depends."""
        options = self.model_dump(mode="json", exclude={"max_memory", "threads"})
        return {"type": type(self).__name__, **options}

    def describe(self, *always: str) -> str:
        """What sets this pass's result apart from others, in a few words."""
        chosen = self.model_dump(mode="json", exclude_defaults=True, exclude={*Transform.model_fields, *always})
        return ", ".join(f"{name}={value}" for name, value in chosen.items())

    @abstractmethod
    def apply(self, model: Checkpoint | LazyModel, context: Context) -> LazyModel: ...

    def needs_onnx(self, model: Checkpoint | LazyModel) -> LazyModel:
        if isinstance(model, Checkpoint):
            raise OliveExtError(
                f"{type(self).__name__} takes an ONNX model, but {model.repository.name} is a checkpoint. "
                "Put StreamingOnnxConversion before it."
            )
        if STAGES in model.companions:
            raise OliveExtError(f"{type(self).__name__} cannot take a split model. Make the split the last pass.")
        return model


def known_options(kind: type[Transform], options: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are set. Any other name is refused."""
    options = kind.spelled_out(dict(options))
    for name, value in options.items():
        if name in kind.cannot_honour:
            if value is not None:
                raise OliveExtError(f"{kind.__name__} cannot honour '{name}': {kind.cannot_honour[name]}. Remove it.")
        elif name not in kind.model_fields:
            raise OliveExtError(f"{kind.__name__} has no option '{name}'.{nearest(name, kind.model_fields)}")
    return {name: value for name, value in options.items() if value is not None and value != "DEFAULT_VALUE"}


def make_transform(kind: type[Transform], options: Mapping[str, Any]) -> Transform:
    try:
        return kind(**known_options(kind, options))
    except ValidationError as error:
        raise OliveExtError(f"{kind.__name__} cannot honour {describe_invalid(error)}.") from None
