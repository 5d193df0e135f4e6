"""Turns a transform into an Olive pass: options in, transform, a whole model out."""

from pathlib import Path
from typing import Any, ClassVar

from olive.model import ModelConfig
from olive.passes import Pass
from olive.passes.pass_config import PassConfigParam
from olive.search.search_parameter import Categorical

from olive_ext.formats.output_folder import OutputFolder
from olive_ext.providers.table import CPU, provider_named
from olive_ext.transforms.base import Transform, known_options, make_transform
from olive_ext.transforms.registry import Step
from olive_ext.transforms.source import Source
from olive_ext.workflow.build import Builder
from olive_ext.workflow.config import SEARCHABLE


class StreamingPass(Pass):
    """A workflow joins neighbouring streaming passes into one write. `run` is for a pass that is called by itself."""

    transform: ClassVar[type[Transform]]
    _accepts_composite_model = True

    @staticmethod
    def is_accelerator_agnostic(accelerator_spec: Any) -> bool:
        return False

    @classmethod
    def _default_config(cls, accelerator_spec: Any) -> dict[str, Any]:
        return {
            name: PassConfigParam(
                # Olive would coerce a value before the transform could refuse it by name.
                type_=type(field.default) if name in SEARCHABLE else Any,
                default_value=field.default,
                search_defaults=Categorical([field.default]) if name in SEARCHABLE else None,
                description=field.description,
            )
            for name, field in cls.transform.model_fields.items()
        }

    @classmethod
    def get_config_params(cls, accelerator_spec: Any, config: Any = None, disable_search: bool = False) -> Any:
        return super().get_config_params(accelerator_spec, known_options(cls.transform, config or {}), disable_search)

    def _run_for_config(self, model: Any, config: Any, output_model_path: str) -> Any:
        transform = make_transform(self.transform, config.model_dump())
        provider = provider_named(str(self.accelerator_spec.execution_provider or CPU.name))
        builder, source = Builder(provider, None, transform.max_memory), Source.of(model.to_json())
        path = Path(output_model_path)
        path = path.with_suffix("") if path.suffix == ".onnx" else path
        with OutputFolder(path).held():
            plan = builder.plan(source, [Step(type(self).__name__, type(self).__name__, {}, transform)], final=True)
            built = builder.build(source, plan, path, final=True)
        return ModelConfig.from_json(built.result.to_json()).create_model()
