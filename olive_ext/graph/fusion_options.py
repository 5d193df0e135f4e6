"""The keys of `optimization_options`."""

import functools
from collections.abc import Mapping
from typing import Any

from olive_ext.common.privacy import import_onnxruntime
from olive_ext.errors import OliveExtError, nearest


def _options_class() -> Any:
    if import_onnxruntime() is None:
        raise OliveExtError(
            "ONNX Runtime's optimizer is needed here, and no ONNX Runtime is installed. "
            "Install olive-ext with one of its extras: cpu, directml or cuda."
        )
    from onnxruntime.transformers import fusion_options

    return fusion_options


@functools.cache
def _known() -> list[str]:
    return [*vars(_options_class().FusionOptions("unet"))]


def check_fusion_options(options: Mapping[str, Any]) -> None:
    for name in options:
        if name not in _known():
            raise OliveExtError(f"'optimization_options' has no key '{name}'.{nearest(name, _known())}")


def make_fusion_options(model_type: str, options: Mapping[str, Any]) -> Any:
    module = _options_class()
    result = module.FusionOptions(model_type)
    vars(result).update(options)
    if kind := options.get("attention_op_type"):
        kinds = module.AttentionOpType.__members__
        if kind not in kinds:
            raise OliveExtError(f"'attention_op_type' must be one of {', '.join(kinds)}, not '{kind}'.")
        result.attention_op_type = kinds[kind]
    return result
