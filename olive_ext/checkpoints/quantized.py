"""Checkpoints that are already quantized: their packed tensors become one recipe for each weight."""

import math
from collections.abc import Callable
from typing import Any

from olive_ext.checkpoints.repository import Repository
from olive_ext.errors import OliveExtError
from olive_ext.quant.prequantized import GroupCoded, TileScaled, Unpacked
from olive_ext.weights.layout import reshaped, transposed
from olive_ext.weights.recipe import Recipe
from olive_ext.weights.values import Finite

_AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)
# These serve kernels that quantize activations or the cache, which the ONNX model keeps in floats.
_ACTIVATION_SCALES = (".input_scale", ".input_scale_ub", ".activation_scale", ".k_scale", ".v_scale", ".kv_scale")


def _unsupported(what: str) -> OliveExtError:
    return OliveExtError(
        f"The checkpoint is quantized with {what}, which is not supported. GPTQ, AWQ and FP8 are; "
        "otherwise convert the unquantized model."
    )


def quantization_of(repository: Repository, config: dict[str, Any]) -> dict[str, Any] | None:
    """The checkpoint's quantization settings, which older tools keep in a file of their own."""
    settings = config.get("quantization_config") or config.get("compression_config")
    if settings:
        return dict(settings)
    if "quantize_config.json" in repository.names:
        return {"quant_method": "gptq", **repository.json("quantize_config.json")}
    if "quant_config.json" in repository.names:
        old = repository.json("quant_config.json")
        return {"quant_method": "awq", "bits": old.get("w_bit"), "group_size": old.get("q_group_size"), **old}
    return None


def check_supported(settings: dict[str, Any]) -> None:
    method = str(settings.get("quant_method", "bitsandbytes" if "load_in_8bit" in settings else None))
    bits: tuple[int, ...] = ()
    if method == "gptq":
        bits, layout = (2, 4, 8), str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
        if layout not in ("gptq", "gptq_v2") or settings.get("is_marlin_format"):
            raise _unsupported(f"GPTQ in the '{layout if layout != 'gptq' else 'marlin'}' format")
        if settings.get("dynamic"):
            raise _unsupported("GPTQ with 'dynamic' settings for each module")
    elif method == "awq":
        bits, layout = (4,), str(settings.get("version") or settings.get("format") or "gemm").lower()
        if layout != "gemm" or settings.get("zero_point") is False:
            raise _unsupported(f"AWQ in the '{layout}' format" if layout != "gemm" else "AWQ without zero points")
    elif method == "compressed-tensors":
        if settings.get("format") not in ("float-quantized", "naive-quantized") or settings.get("transform_config"):
            raise _unsupported(f"compressed-tensors in the '{settings.get('format')}' format, or with transforms")
    elif method not in ("fp8", "fbgemm_fp8"):
        raise _unsupported(method)
    if bits and settings.get("bits") not in bits:
        raise _unsupported(f"{method.upper()} at {settings.get('bits')} bits")


def _group_coded(module: str, take: Callable[[str], Recipe], groups: Recipe | None, settings: dict[str, Any]) -> Recipe:
    bits, words, scales = settings["bits"], take("qweight"), transposed(Finite(take("scales")))
    zero_words = take("qzeros")
    if settings["quant_method"] == "awq":
        codes, zeros = (transposed(Unpacked(part, bits, _AWQ_ORDER)) for part in (words, zero_words))
    else:
        first_format = "gptq_v2" not in (settings.get("checkpoint_format"), settings.get("format"))
        codes = Unpacked(transposed(words), bits)
        zeros = transposed(Unpacked(zero_words, bits, increment=int(first_format)))
    group = settings.get("group_size") or -1
    group = codes.width if group < 0 else min(group, codes.width)
    expected = (codes.height, math.ceil(codes.width / group))
    if (
        {words.dtype.itemsize, zero_words.dtype.itemsize} != {4}
        or not scales.shape == zeros.shape == expected
        or (groups is not None and groups.shape != (codes.width,))
    ):
        raise OliveExtError(
            f"The shapes of '{module}' contradict 'bits' or 'group_size' in the quantization_config. "
            "Use the config that came with the weights."
        )
    return GroupCoded(codes, zeros, scales, bits, group, groups, bool(settings.get("desc_act")) and groups is not None)


def _tile_scaled(weight: Recipe, scales: Recipe, settings: dict[str, Any]) -> Recipe:
    if scales.size in (1, weight.height):
        tile = (weight.height if scales.size == 1 else 1, weight.width)
    else:
        schemes = [group.get("weights") or {} for group in (settings.get("config_groups") or {}).values()]
        sizes = [settings.get("weight_block_size"), *(scheme.get("block_structure") for scheme in schemes)]
        high, wide = next(filter(None, sizes), (128, 128))
        tile = (high, wide)
    grid = (math.ceil(weight.height / tile[0]), math.ceil(weight.width / tile[1]))
    if math.prod(grid) != scales.size:
        raise OliveExtError(f"The shape of {scales.label} contradicts the block size in the quantization_config.")
    return TileScaled(weight, reshaped(scales, grid), tile)


def with_plain_weights(tensors: dict[str, Recipe], settings: dict[str, Any]) -> dict[str, Recipe]:
    """The tensors with each quantized module's parts replaced by its `weight`."""
    rest = {name: recipe for name, recipe in tensors.items() if not name.endswith(_ACTIVATION_SCALES)}
    for name, recipe in tensors.items():
        module, _, leaf = name.rpartition(".")

        def take(part: str, module: str = module) -> Recipe:
            if f"{module}.{part}" not in rest:
                raise OliveExtError(f"Tensor '{module}.{part}' is missing from the quantized checkpoint.")
            return rest.pop(f"{module}.{part}")

        if leaf == "qweight" and settings["quant_method"] in ("gptq", "awq"):
            rest[f"{module}.weight"] = _group_coded(module, take, rest.pop(f"{module}.g_idx", None), settings)
        elif leaf == "weight" and recipe.dtype.name.startswith("float8"):
            scales = take("weight_scale_inv" if f"{name}_scale_inv" in rest else "weight_scale")
            rest[name] = _tile_scaled(recipe, scales, settings)
    return rest
