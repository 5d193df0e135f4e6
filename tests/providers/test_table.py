"""The provider table against ONNX Runtime's own list of kernels."""

import json
import os
from pathlib import Path

import onnx
import pytest

from olive_ext.providers.table import DIRECTML


def test_directml_has_every_operator_and_type_in_the_table():
    """ORT_KERNELS names a JSON list of kernels: providers, then operators, then their opsets and types."""
    if not os.environ.get("ORT_KERNELS"):
        pytest.skip("ORT_KERNELS is not set")
    kernels = json.loads(Path(os.environ["ORT_KERNELS"]).read_bytes())["providers"][DIRECTML.name]
    for operator, types in DIRECTML.operators.items():
        newest = kernels[operator if "::" in operator else f"ai.onnx::{operator}"][0]
        has = {name for names in newest["types"].values() for name in names}
        wanted = {onnx.TensorProto.DataType.Name(dtype.value).lower() for dtype in types}
        assert wanted <= has or operator.endswith("EmbedLayerNormalization"), operator
