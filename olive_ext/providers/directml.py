"""The operators that DirectML has in ONNX Runtime 1.24, by the types that their data may have."""

_FLOATS = frozenset({"FLOAT", "FLOAT16"})
_BYTES = frozenset({"INT8", "UINT8"})
_SIGNED = frozenset({"INT8", "INT16", "INT32", "INT64"})
_UNSIGNED = frozenset({"UINT8", "UINT16", "UINT32", "UINT64"})
_LONG = frozenset({"INT64", "UINT64"})
_NUMBERS = _FLOATS | _SIGNED | _UNSIGNED


def _taking(types: frozenset[str] | set[str], standard: str, microsoft: str = "") -> dict[str, frozenset]:
    names = [*standard.split(), *(f"com.microsoft::{name}" for name in microsoft.split())]
    return dict.fromkeys(names, frozenset(types))


OPERATORS = {
    **_taking(
        _NUMBERS | {"BOOL", "DOUBLE"},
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
        _FLOATS | _LONG | {"INT32", "UINT32"},
        "CumSum ReduceSum ReduceSumSquare ReduceMean ReduceProd ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp",
    ),
    **_taking(_FLOATS | _SIGNED, "Abs Neg"),
    **_taking((_FLOATS | _SIGNED) - _LONG, "Relu PRelu"),
    **_taking(_NUMBERS - _LONG, "Mod"),
    **_taking((_NUMBERS - _LONG) | {"BOOL"}, "NonZero"),
    **_taking(_FLOATS | {"INT32"}, "Pow"),
    **_taking(_FLOATS | _BYTES, "MaxPool Resize"),
    **_taking({"FLOAT", "INT16", "INT32", "INT64"}, "Range"),
    **_taking({"FLOAT"}, "IsInf DynamicQuantizeLinear", "DynamicQuantizeMatMul"),
    **_taking({"BOOL"}, "And Or Xor Not If"),
    **_taking({"INT64"}, "ConstantOfShape"),
    **_taking(_LONG | {"INT32", "UINT32"}, "OneHot"),
    **_taking({"INT32"}, "", "EmbedLayerNormalization"),
    **_taking(_SIGNED | _UNSIGNED, "BitwiseAnd BitwiseOr BitwiseXor BitwiseNot"),
    **_taking(_UNSIGNED, "BitShift"),
    **_taking(_BYTES | {"INT4", "UINT4"}, "DequantizeLinear"),
    **_taking(
        _BYTES,
        "MatMulInteger ConvInteger QLinearMatMul QLinearConv",
        "MatMulIntegerToFloat QAttention QLinearAdd QLinearSigmoid DequantizeLinear",
    ),
}
