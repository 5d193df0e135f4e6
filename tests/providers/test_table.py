"""The provider table against ONNX Runtime's own list of kernels."""

import json
import os
import re
from pathlib import Path

import onnx
import pytest

from olive_ext.providers.table import DIRECTML

KERNELS = Path(os.environ.get("ORT_KERNELS") or Path(__file__).parents[3] / "shared/reference/kernels.json")
"""A JSON list of kernels: providers, then operators, then their opsets and types."""
pytestmark = pytest.mark.skipif(not KERNELS.is_file(), reason="ORT_KERNELS names no file")


def test_an_operator_is_refused_at_the_opsets_where_directml_lacks_it():
    kernels = json.loads(KERNELS.read_bytes())["providers"][DIRECTML.name]
    gaps = {}
    for operator in (name for name in DIRECTML.operators if onnx.defs.has(name)):
        starts = {int(re.search(r"\d+", entry["opset"])[0]) for entry in kernels[f"ai.onnx::{operator}"]}
        if onnx.defs.get_schema(operator, DIRECTML.max_opset).since_version not in starts:
            gaps[operator] = max(
                o
                for o in range(7, 22)
                if onnx.defs.has(operator, o) and onnx.defs.get_schema(operator, o).since_version in starts
            )
    assert gaps.pop("If") - 1 == DIRECTML.branch_opset  # ConstantOfShape is missing at 20
    del gaps["Dropout"]  # which ONNX Runtime removes
    assert gaps == DIRECTML.last_opsets


def test_directml_has_every_operator_and_type_in_the_table():
    kernels = json.loads(KERNELS.read_bytes())["providers"][DIRECTML.name]
    for operator, types in DIRECTML.operators.items():
        newest = kernels[operator if "::" in operator else f"ai.onnx::{operator}"][0]
        has = {name for names in newest["types"].values() for name in names}
        wanted = {name.lower() for name in types}
        assert wanted <= has or operator.endswith("EmbedLayerNormalization"), operator
