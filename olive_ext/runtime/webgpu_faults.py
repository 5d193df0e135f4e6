"""Tries out a fault of the WebGPU plug-in that gives wrong results without a word.

On Vulkan, plug-in 0.6 compiles its attention for 32 or more tokens so that one tile's scores are added to the next's.
"""

from functools import cache

import numpy as np

from olive_ext.hardware.devices import Device
from olive_ext.providers.table import WEBGPU
from olive_ext.providers.webgpu import SAFE_STEP
from olive_ext.runtime.device_ops import one_node
from olive_ext.runtime.sessions import open_session


@cache
def _attends_wrongly(device: Device) -> bool:
    """With no queries or keys to go by, every token must get the same share."""
    count = 2 * (SAFE_STEP + 1)
    graph = one_node("MultiHeadAttention", ("float32",) * 3, domain="com.microsoft", num_heads=1)
    values = np.eye(count, dtype=np.float32)[None]
    session = open_session(graph, device, 1, alone=False, batches=False)
    (shares,) = session.run(None, {"0": 0 * values, "1": 0 * values, "2": values})
    return not np.allclose(shares, 1 / count, rtol=1e-3)


def longest_right_step(device: Device) -> int | None:
    """None if there is no limit."""
    return SAFE_STEP if device.provider is WEBGPU and _attends_wrongly(device) else None
