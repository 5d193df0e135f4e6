"""Scales that a float32 graph stores in bfloat16. ONNX Runtime widens them once, as it loads the model."""

from collections.abc import Sequence

import onnx_ir as ir

from olive_ext.graph.emit import Emitter


def widened(e: Emitter, tensors: Sequence[ir.Value], dtype: ir.DataType) -> list[ir.Value]:
    """A matrix's codes, scales and any zero points, as an operator on activations of that type takes them.

    Given constant codes and scales that are not constant, MatMulNBits silently answers nonsense. That would be the case
    in a session without graph optimizations, were it not for the Identity, which any other session removes.
    """
    codes, scales, *zeros = tensors
    if scales.dtype != ir.DataType.BFLOAT16 or scales.dtype == dtype:
        return list(tensors)
    return [*e.shared((codes, dtype), lambda: (e("Identity", codes), e.cast(scales, dtype))), *zeros]


def readers(weight: ir.Value) -> list[ir.Node]:
    """The nodes that take a stored tensor, as it is or widened."""
    return [
        reader
        for node in weight.consumers()
        for reader in (node.outputs[0].consumers() if node.op_type in ("Identity", "Cast") else (node,))
    ]
