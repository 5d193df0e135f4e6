"""What the WebGPU plug-in 0.6 takes, and the settings that it is run with."""

ALLOW_SOFTWARE = "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"
"""The plug-in's own switch for an adapter that is drawn in software."""
SAFE_STEP = 31
"""The most tokens for which its attention is right on Vulkan."""

_RECORDED = (
    "Add Sub Mul Div Min Max Clip Neg Exp Log Sqrt Erf Floor Tanh Sigmoid Softplus Softmax Relu Equal Greater Less "
    "Where Cast Identity Reshape Unsqueeze Squeeze Transpose Expand Concat Split Slice Gather GatherElements "
    "ReduceSum ReduceMean ReduceMax Pow MatMul MatMulNBits GatherBlockQuantized "
    "SimplifiedLayerNormalization SkipSimplifiedLayerNormalization FastGelu QuickGelu "
    "RotaryEmbedding GroupQueryAttention"
)
RECORDED = frozenset(_RECORDED.split())
"""The operators that a captured step may hold."""


def settings(*, capture: bool) -> dict[str, str]:
    """Without the first, a float16 MatMul also adds up in float16."""
    return {"enableMatmulFp32Accumulation": "1", "enableGraphCapture": str(int(capture))}
