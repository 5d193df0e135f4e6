"""What Olive's own passes need, as multiples of the model's size. benchmarks/preflight.py measures them."""

from typing import NamedTuple

from olive_ext.common.units import MIB

OLIVE_IMPORT = 330 * MIB
"""What importing Olive, with torch and transformers, adds to this process."""


class Cost(NamedTuple):
    memory: float
    fixed: int = 200 * MIB
    size: float = 1.0


# A checkpoint's size is taken in float32, in which these passes hold it.
_COSTS = {
    "OnnxConversion": Cost(2.5, 800 * MIB, 1.25),
    "OptimumConversion": Cost(2.3, 1500 * MIB, 1.25),
    "ModelBuilder": Cost(2.4, 600 * MIB),
    "OrtTransformersOptimization": Cost(8.5, 800 * MIB),
    "OptimumMerging": Cost(3.0),
    "OnnxBlockWiseRtnQuantization": Cost(1.5),
    "OnnxFloatToFloat16": Cost(3.7),
}
_ANY_OTHER = Cost(2.0)


def stock_cost(pass_type: str) -> tuple[Cost, bool]:
    """The cost, and whether it was measured for this pass. Any other is taken to load and copy the model."""
    return _COSTS.get(pass_type, _ANY_OTHER), pass_type in _COSTS
