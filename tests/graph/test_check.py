"""What the real DirectML refuses or miscomputes is refused at the build."""

import onnx
import onnx_ir as ir
import pytest

from olive_ext.formats.spec import IN_PLACE
from olive_ext.graph.check import provider_faults
from olive_ext.providers.table import CUDA, DIRECTML

NBITS = "y = com.microsoft.MatMulNBits <K = 96, N = 4, bits = 8, block_size = 32> (x, q, s, q)"
LENGTH = "size = Shape <start = 1> (x) length = Cast <to = 1> (size) y = Mul (x, length)"


@pytest.mark.parametrize(
    ("body", "opset", "fault"),
    [
        (NBITS, 21, "even number of whole blocks"),
        ("y = ScatterND (x, i, x)", 18, "only up to opset 17"),
        (LENGTH, 21, "mixes a shape with values on the GPU"),
        ("y = Reshape (x, i)", 21, "takes a size from values on the GPU"),
    ],
)
def test_rules_of_directml(body, opset, fault):
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "com.microsoft" : 1]>'
    text = f"{header} g (float[1, T] x, uint8[4] q, float[4] s, int64[2] i) => (float[1, T] y) {{ {body} }}"
    model = ir.from_proto(onnx.parser.parse_model(text))
    model.metadata_props[IN_PLACE] = "1"
    assert [found for found in provider_faults(model, DIRECTML) if fault in found]
    assert not provider_faults(model, CUDA)
