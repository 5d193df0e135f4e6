"""The one table of providers, with a flag for each limit. The limits are those of ONNX Runtime 1.24."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from olive_ext.common.units import GIB
from olive_ext.errors import OliveExtError, nearest
from olive_ext.providers import directml, webgpu


@dataclass(frozen=True, eq=False)
class Provider:
    name: str
    """ONNX Runtime's and Olive's."""
    kind: str
    """What users type, and GenAI's name for a GPU provider."""
    title: str
    extra: str
    packages: tuple[str, ...]
    """Its ONNX Runtime, its GenAI and any plug-in, as pip requirements."""
    is_gpu: bool = True
    system: str | None = None
    """The one `sys.platform` that has it."""
    runs: tuple[str, ...] = ()
    """The kinds whose builds it can run beside its own, and `foreign` for a folder that does not say."""
    why_not_others: str = ""

    # Graphs
    max_opset: int = 24
    branch_opset: int = 21
    """The highest opset, up to the builder's, at which it runs If itself."""
    operators: Mapping[str, frozenset[str]] | None = None
    """None where the provider leaves what it lacks to the CPU at little cost."""
    last_opsets: Mapping[str, int] = field(default_factory=dict)
    """The operators whose newest definition it lacks, each with the last opset at which it has them."""
    max_elements: int | None = None
    captures: bool = False
    """Whether a decoder with an in-place cache always runs under graph capture."""
    recorded: frozenset[str] = frozenset()
    """If capture is a choice, the operators that allow it."""
    splittable: bool = True
    scales_stream: bool = False
    """Whether float16 is kept from overflowing by a scaled residual stream, instead of one in float32."""
    narrow_norms: bool = False
    """Whether a float16 norm keeps its mean square in float16 too."""
    packs_floats: bool = False
    """Whether an unquantized decoder gets packed projections, folded factors and an early pick of its last token."""
    centres_keys: bool = False
    """Whether keys are cached less their bias, which float16 would round too coarsely."""
    infers_with_allowzero: bool = True
    """Whether a Reshape with `allowzero` understands -1."""
    logic: bool = True
    """Whether And and Or are always right."""
    relative_bias: bool = False
    """Whether it has T5's RelativePositionBias."""

    experts: bool = True
    """Whether it has MoE and QMoE."""
    recurrent: bool = True
    """Whether it has LinearAttention and CausalConvWithState."""

    # Attention
    sinks: bool = True
    shared_caches: bool = True
    """Whether GroupQueryAttention can read another layer's cache, given no keys or values of its own."""
    max_head_size: int | None = None
    rotates_in_attention: bool = True
    packed_qkv: bool = True
    attention_bias: bool = True
    attention_positions: bool = True
    """Whether GroupQueryAttention heeds `position_ids`."""
    padding_masks: bool = True
    """Whether MultiHeadAttention and Attention take a mask of padding."""
    norms_in_attention: bool = False
    """Whether ONNX Runtime, as it loads a model, moves the norms of queries and keys into GroupQueryAttention."""
    separate_past: bool = True
    """Whether GroupQueryAttention reads `past`. If not, past and present must be one buffer."""
    windows: bool = True
    soft_caps: bool = True
    float32_attention: bool = True
    flash_attention: bool = False
    """Whether fused attention does without the whole matrix of scores."""
    fused_head_sizes: tuple[int, ...] = ()
    """If attention is one kernel only at some head sizes, those."""
    chunked_prefill: bool = True
    """Whether a step of several tokens may continue a cache."""

    # Quantized weights
    accuracy_level: int = 0
    paired_blocks: bool = False
    """Whether a quantized row must be an even number of whole blocks, with zero points."""
    fused_width: int = 1
    """One token is multiplied without expanding the matrix only if this divides its width."""
    fused_8_bits: bool = True
    """Whether that also holds at 8 bits. If not, a decoder's 8-bit matrices are stored as two 4-bit planes."""
    fused_mlp: bool = False
    """Whether a norm, gate and up projections and SiLU run as one kernel, if those have no zero points."""
    gathers_blocks: bool = False
    """Whether embeddings are looked up by GatherBlockQuantized."""
    group_indices: bool = True
    """Whether MatMulNBits takes `g_idx`, and zero points in floats."""
    streamlines: bool = False
    """Whether a quantized decoder gets packed projections, folded scales and an early pick of its last token."""
    free_split: bool = False
    """Whether a Split costs nothing, so that any MatMuls of one input are best joined."""

    # Running
    prepacking: tuple[float, float] = (1.0, 1.0)
    """What float and quantized weights take once loaded, over their size."""
    compiles_steps: bool = False
    """Whether a step runs as one compiled graph, with one temporary buffer, on caches rounded up to a power of two."""
    max_buffer: int | None = None
    max_weight: int | None = None
    """The bytes over which a matrix is split, unless the adapter at hand takes fewer."""
    prefill_chunk: int = 128
    """A prompt is prefilled in chunks that end at multiples of this, so cached chunks equal freshly computed ones."""
    expands_weights: bool = False
    """Whether a step of many tokens turns each quantized matrix into floats first."""
    fused_rows: int = 1
    """Up to this many rows take the same quantized kernel as one."""
    fused_batches_since: tuple[int, int] | None = None
    """The release of ONNX Runtime from which two rows take about as long as one, with quantized weights."""
    through_genai: bool = False
    """Whether an in-place cache needs onnxruntime-genai, since ONNX Runtime's Python API cannot place one."""

    def __deepcopy__(self, _: object) -> "Provider":
        return self


CPU = Provider(
    "CPUExecutionProvider",
    "cpu",
    "the CPU",
    "cpu",
    ("onnxruntime", "onnxruntime-genai"),
    is_gpu=False,
    runs=("cuda", "dml", "webgpu", "foreign"),
    accuracy_level=4,
    streamlines=True,
    prepacking=(1.25, 1.5),
)
CUDA = Provider(
    "CUDAExecutionProvider",
    "cuda",
    "CUDA",
    "cuda",
    ("onnxruntime-gpu", "onnxruntime-genai-cuda"),
    runs=("dml", "foreign"),
    why_not_others="CUDA has no float32 attention",
    scales_stream=True,
    narrow_norms=True,
    packs_floats=True,
    relative_bias=True,
    centres_keys=True,
    shared_caches=False,
    max_head_size=256,
    float32_attention=False,
    flash_attention=True,
    streamlines=True,
    prefill_chunk=1024,
    expands_weights=True,
    fused_batches_since=(1, 28),
)
CUDA_SETTINGS = {"enable_skip_layer_norm_strict_mode": "1"}
"""Up to ONNX Runtime 1.27, a float16 norm otherwise adds up in float16."""
DIRECTML = Provider(
    "DmlExecutionProvider",
    "dml",
    "DirectML",
    "directml",
    ("onnxruntime-windowsml", "onnxruntime-genai-winml"),
    system="win32",
    why_not_others="DirectML would ignore some of its operators' settings and answer wrongly",
    max_opset=21,
    branch_opset=19,
    operators=directml.OPERATORS,
    last_opsets={"ScatterElements": 17, "ScatterND": 17},
    max_elements=2**32 - 1,
    captures=True,
    splittable=False,
    scales_stream=True,
    narrow_norms=True,
    centres_keys=True,
    infers_with_allowzero=False,
    experts=False,
    recurrent=False,
    sinks=False,
    shared_caches=False,
    rotates_in_attention=False,
    packed_qkv=False,
    attention_bias=False,
    separate_past=False,
    windows=False,
    soft_caps=False,
    fused_head_sizes=(80, 96, 128),
    chunked_prefill=False,
    paired_blocks=True,
    group_indices=False,
    fused_width=256,
    fused_8_bits=False,
    streamlines=True,
    free_split=True,
    compiles_steps=True,
    max_buffer=4 * GIB,
    through_genai=True,
)
WEBGPU = Provider(
    "WebGpuExecutionProvider",
    "webgpu",
    "WebGPU",
    "webgpu",
    ("onnxruntime", "onnxruntime-genai", "onnxruntime-ep-webgpu"),
    why_not_others="WebGPU would ignore some of its operators' settings, or leave them to the CPU",
    recorded=webgpu.RECORDED,
    scales_stream=True,
    centres_keys=True,
    packs_floats=True,
    logic=False,
    shared_caches=False,
    attention_positions=False,
    padding_masks=False,
    norms_in_attention=True,
    soft_caps=False,
    flash_attention=True,
    fused_mlp=True,
    gathers_blocks=True,
    group_indices=False,
    streamlines=True,
    max_weight=GIB,
    fused_rows=3,
)
PROVIDERS = {provider.name: provider for provider in (CPU, CUDA, DIRECTML, WEBGPU)}
CANNOT_SPLIT = (
    "DirectML cannot run a stage of a split model: onnxruntime-genai drives one device, and ONNX Runtime's "
    "Python API keeps a cache on the first adapter only. Use CUDA or the CPU, or a model that fits one GPU."
)
_SPELLINGS = {name.lower(): one for one in PROVIDERS.values() for name in (one.kind, one.extra, one.name)}


def provider_named(name: str) -> Provider:
    """By ONNX Runtime's name, as a workflow gives it."""
    if name not in PROVIDERS:
        raise OliveExtError(
            f"The streaming passes build for {', '.join(PROVIDERS)}, not for '{name}'.{nearest(name, PROVIDERS)}"
        )
    return PROVIDERS[name]


def find_provider(name: str | None) -> Provider | None:
    """By any of its names."""
    return _SPELLINGS.get((name or "").lower())


def parse_provider(name: str) -> Provider:
    if provider := find_provider(name):
        return provider
    *others, last = (provider.kind for provider in PROVIDERS.values())
    raise OliveExtError(f"There is no provider '{name}'; use {', '.join(others)} or {last}.{nearest(name, _SPELLINGS)}")
