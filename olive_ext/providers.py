"""What differs between execution providers, as data. The limits are those of ONNX Runtime 1.24."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from onnx_ir import DataType

from olive_ext.errors import OliveExtError, nearest

_FLOATS = frozenset({DataType.FLOAT, DataType.FLOAT16})
_BYTES = frozenset({DataType.INT8, DataType.UINT8})
_SIGNED = frozenset({DataType.INT8, DataType.INT16, DataType.INT32, DataType.INT64})
_UNSIGNED = frozenset({DataType.UINT8, DataType.UINT16, DataType.UINT32, DataType.UINT64})
_LONG = frozenset({DataType.INT64, DataType.UINT64})
_NUMBERS = _FLOATS | _SIGNED | _UNSIGNED


def _taking(types: frozenset[DataType] | set[DataType], standard: str, microsoft: str = "") -> dict[str, frozenset]:
    names = [*standard.split(), *(f"com.microsoft::{name}" for name in microsoft.split())]
    return dict.fromkeys(names, frozenset(types))


# The operators that DirectML has, by the types that their data may have.
_DIRECTML_OPERATORS = {
    **_taking(
        _NUMBERS | {DataType.BOOL, DataType.DOUBLE},
        "Identity Cast CastLike Shape Size Reshape Flatten Squeeze Unsqueeze Transpose Expand Tile Concat Split Slice "
        "Pad Trilu EyeLike Gather GatherElements GatherND ScatterElements ScatterND Where ReduceMax ReduceMin "
        "DepthToSpace SpaceToDepth ReverseSequence Col2Im",
    ),
    **_taking(
        _NUMBERS,
        "Add Sub Mul Div Min Max Clip Sign ArgMin ArgMax TopK Equal Less LessOrEqual Greater GreaterOrEqual",
    ),
    **_taking(
        _FLOATS,
        "MatMul Gemm Einsum Sum Mean Sqrt Reciprocal Exp Log Erf Floor Ceil Round IsNaN Dropout "
        "Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh "
        "Sigmoid HardSigmoid Softmax LogSoftmax Hardmax Softplus Softsign LeakyRelu Elu Selu Celu ThresholdedRelu "
        "LayerNormalization SimplifiedLayerNormalization BatchNormalization InstanceNormalization LpNormalization LRN "
        "Conv ConvTranspose AveragePool GlobalAveragePool GlobalMaxPool LSTM GRU RNN DFT STFT QuantizeLinear",
        "Attention MultiHeadAttention GroupQueryAttention RotaryEmbedding MatMulNBits FusedMatMul "
        "SkipLayerNormalization SkipSimplifiedLayerNormalization GroupNorm NhwcConv "
        "Gelu FastGelu QuickGelu BiasGelu BiasSplitGelu BiasAdd QuantizeLinear",
    ),
    **_taking(
        _FLOATS | _LONG | {DataType.INT32, DataType.UINT32},
        "CumSum ReduceSum ReduceSumSquare ReduceMean ReduceProd ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp",
    ),
    **_taking(_FLOATS | _SIGNED, "Abs Neg"),
    **_taking((_FLOATS | _SIGNED) - _LONG, "Relu PRelu"),
    **_taking(_NUMBERS - _LONG, "Mod"),
    **_taking((_NUMBERS - _LONG) | {DataType.BOOL}, "NonZero"),
    **_taking(_FLOATS | {DataType.INT32}, "Pow"),
    **_taking(_FLOATS | _BYTES, "MaxPool Resize"),
    **_taking({DataType.FLOAT, DataType.INT16, DataType.INT32, DataType.INT64}, "Range"),
    **_taking({DataType.FLOAT}, "IsInf DynamicQuantizeLinear", "DynamicQuantizeMatMul"),
    **_taking({DataType.BOOL}, "And Or Xor Not If"),
    **_taking({DataType.INT64}, "ConstantOfShape"),
    **_taking(_LONG | {DataType.INT32, DataType.UINT32}, "OneHot"),
    **_taking({DataType.INT32}, "", "EmbedLayerNormalization"),
    **_taking(_SIGNED | _UNSIGNED, "BitwiseAnd BitwiseOr BitwiseXor BitwiseNot"),
    **_taking(_UNSIGNED, "BitShift"),
    **_taking(_BYTES | {DataType.INT4, DataType.UINT4}, "DequantizeLinear"),
    **_taking(
        _BYTES,
        "MatMulInteger ConvInteger QLinearMatMul QLinearConv",
        "MatMulIntegerToFloat QAttention QLinearAdd QLinearSigmoid DequantizeLinear",
    ),
}


@dataclass(frozen=True)
class Provider:
    name: str
    title: str
    genai_name: str | None
    max_opset: int = 24
    operators: Mapping[str, frozenset[DataType]] | None = field(default=None, compare=False)
    """None where the provider leaves what it lacks to the CPU at little cost."""
    last_opsets: Mapping[str, int] = field(default_factory=dict, compare=False)
    """The operators whose newest definition it lacks, each with the last opset at which it has them."""
    max_elements: int | None = None
    captures: bool = False
    """Whether a decoder with an in-place cache always runs under graph capture."""
    splittable: bool = True
    rotates_in_attention: bool = True
    packed_qkv: bool = True
    free_split: bool = False
    """Whether a Split costs nothing, so that any MatMuls of one input are best joined."""
    fused_head_sizes: tuple[int, ...] = ()
    """If attention is one kernel only at some head sizes, those."""
    scales_stream: bool = False
    """Whether float16 is kept from overflowing by a scaled residual stream, instead of one in float32."""
    windows_and_caps: bool = True
    float32_attention: bool = True
    paired_blocks: bool = False
    """Whether a quantized row must be an even number of whole blocks, with zero points."""
    fused_width: int = 1
    """One token is multiplied without expanding the matrix only if this divides its width."""
    fused_8_bits: bool = True
    """Whether that also holds at 8 bits. If not, a decoder's 8-bit matrices are stored as two 4-bit planes."""
    accuracy_level: int = 0
    streamlines: bool = False
    """Whether a quantized decoder gets packed projections, absorbed scales and an early pick of its last token."""
    relative_bias: bool = False
    """Whether it has T5's RelativePositionBias."""

    @property
    def is_gpu(self) -> bool:
        return self.genai_name is not None


CPU = Provider("CPUExecutionProvider", "the CPU", None, accuracy_level=4, streamlines=True)
CUDA = Provider("CUDAExecutionProvider", "CUDA", "cuda", float32_attention=False, relative_bias=True)
DIRECTML = Provider(
    "DmlExecutionProvider",
    "DirectML",
    "dml",
    max_opset=21,
    operators=_DIRECTML_OPERATORS,
    last_opsets={"ScatterElements": 17, "ScatterND": 17},
    max_elements=2**32 - 1,
    captures=True,
    splittable=False,
    rotates_in_attention=False,
    packed_qkv=False,
    free_split=True,
    fused_head_sizes=(128, 96, 80),
    scales_stream=True,
    windows_and_caps=False,
    paired_blocks=True,
    fused_width=256,
    fused_8_bits=False,
    streamlines=True,
)
PROVIDERS = {provider.name: provider for provider in (CPU, CUDA, DIRECTML)}


def provider_named(name: str) -> Provider:
    if name not in PROVIDERS:
        raise OliveExtError(
            f"The streaming passes build for {', '.join(PROVIDERS)}, not for '{name}'.{nearest(name, PROVIDERS)}"
        )
    return PROVIDERS[name]
