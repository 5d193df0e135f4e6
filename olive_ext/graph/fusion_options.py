"""The keys of `optimization_options`."""

import functools
from collections.abc import Mapping
from typing import Any

from olive_ext.common.privacy import import_onnxruntime
from olive_ext.errors import OliveExtError, nearest

_MASK_FORMATS = range(4)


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
    for name, value in options.items():
        if name not in _known():
            raise OliveExtError(f"'optimization_options' has no key '{name}'.{nearest(name, _known())}")
        if name == "attention_op_type":
            if value is not None:
                raise OliveExtError("'attention_op_type' has no effect here. Choose the attention with 'use_gqa'.")
        elif name == "attention_mask_format":
            if value not in _MASK_FORMATS:
                raise OliveExtError(f"'{name}' in 'optimization_options' must be a number from 0 to 3, not {value!r}.")
        elif value not in (True, False):
            raise OliveExtError(f"'{name}' in 'optimization_options' must be true or false, not {value!r}.")


def make_fusion_options(model_type: str, options: Mapping[str, Any]) -> Any:
    result = _options_class().FusionOptions(model_type)
    vars(result).update(options)
    return result
