"""Checkpoints that are already quantized: their packed tensors become one recipe for each weight."""

import math
from collections.abc import Callable
from typing import Any

from olive_ext.checkpoints.mxfp4 import mxfp4
from olive_ext.checkpoints.repository import Repository
from olive_ext.errors import OliveExtError
from olive_ext.quant.prequantized import GroupCoded, MiddleCodes, TileScaled, Unpacked
from olive_ext.weights.layout import reshaped, row_range, transposed
from olive_ext.weights.recipe import Recipe
from olive_ext.weights.values import Finite

_AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)
# These serve kernels that quantize activations or the cache, which the ONNX model keeps in floats.
_ACTIVATION_SCALES = (".input_scale", ".input_scale_ub", ".activation_scale", ".k_scale", ".v_scale", ".kv_scale")


def _unsupported(what: str) -> OliveExtError:
    return OliveExtError(
        f"The checkpoint is quantized with {what}, which is not supported. GPTQ, AWQ, FP8, MXFP4 and "
        "compressed-tensors' packed integers are; otherwise convert the unquantized model."
    )


def quantization_of(repository: Repository, config: dict[str, Any]) -> dict[str, Any] | None:
    """The checkpoint's quantization settings, which older tools keep in a file of their own."""
    settings = config.get("quantization_config") or config.get("compression_config")
    if settings:
        return dict(settings)
    if isinstance(config.get("quantization"), dict):
        return {"quant_method": "MLX"}
    if "quantize_config.json" in repository.names:
        return {"quant_method": "gptq", **repository.json("quantize_config.json")}
    if "quant_config.json" in repository.names:
        old = repository.json("quant_config.json")
        return {"quant_method": "awq", "bits": old.get("w_bit"), "group_size": old.get("q_group_size"), **old}
    return None


def _method(settings: dict[str, Any]) -> str:
    """Some tools do not sign their settings."""
    if settings.get("quant_method"):
        return str(settings["quant_method"])
    if {"load_in_4bit", "load_in_8bit"} & set(settings):
        return "bitsandbytes"
    if "quant_algo" in settings:
        return "NVIDIA's ModelOpt"
    if {"bits", "group_size"} == {key for key, value in settings.items() if isinstance(value, int)}:
        return "MLX"
    raise OliveExtError(
        "The checkpoint's quantization_config has no 'quant_method', so its format is not known. Add that key if it "
        "is 'gptq' or 'awq'; otherwise convert the unquantized model."
    )


def _packed_scheme(settings: dict[str, Any]) -> tuple[int, int, bool]:
    """The bits, the group size and the symmetry of compressed-tensors' packed integers."""
    schemes = {
        (
            scheme.get("type", "int"),
            scheme.get("num_bits"),
            scheme.get("group_size") or -1,
            scheme.get("symmetric", True),
        )
        for scheme in _schemes(settings)
    }
    if len(schemes) != 1:
        raise _unsupported(f"compressed-tensors' pack-quantized format in {len(schemes)} schemes instead of one")
    kind, bits, group, symmetric = schemes.pop()
    if kind != "int" or bits not in (2, 4, 8):
        raise _unsupported(f"compressed-tensors' pack-quantized format in {kind}{bits}")
    if strategies := {scheme.get("strategy") for scheme in _schemes(settings)} - {"group", "channel", None}:
        raise _unsupported(f"compressed-tensors' pack-quantized format with the strategy '{strategies.pop()}'")
    return bits, group, symmetric


def _schemes(settings: dict[str, Any]) -> list[dict[str, Any]]:
    groups = (settings.get("config_groups") or {}).values()
    return [group["weights"] for group in groups if isinstance(group, dict) and group.get("weights")]


def check_supported(settings: dict[str, Any]) -> None:
    method = _method(settings)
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
        if settings.get("transform_config"):
            raise _unsupported("compressed-tensors with transforms")
        if settings.get("format") == "pack-quantized":
            _packed_scheme(settings)
        elif settings.get("format") not in ("float-quantized", "naive-quantized"):
            raise _unsupported(f"compressed-tensors in the '{settings.get('format')}' format")
    elif method not in ("fp8", "fbgemm_fp8", "mxfp4"):
        raise _unsupported(method)
    if bits and settings.get("bits") not in bits:
        raise _unsupported(f"{method.upper()} at {settings.get('bits')} bits")


def _checked(module: str, matrix: GroupCoded, *words: Recipe) -> Recipe:
    expected = (matrix.height, math.ceil(matrix.width / matrix.group))
    if (
        {part.dtype.itemsize for part in words} != {4}
        or not matrix.scales.shape == matrix.zeros.shape == expected
        or (matrix.groups is not None and matrix.groups.shape != (matrix.width,))
    ):
        raise OliveExtError(
            f"The shapes of '{module}' contradict 'bits' or 'group_size' in the quantization_config. "
            "Use the config that came with the weights."
        )
    return matrix


def _group_size(stated: int | None, codes: Recipe) -> int:
    return min(stated, codes.width) if stated and stated > 0 else codes.width


def _group_coded(module: str, take: Callable[[str], Recipe], groups: Recipe | None, settings: dict[str, Any]) -> Recipe:
    bits, words, scales = settings["bits"], take("qweight"), transposed(Finite(take("scales")))
    zero_words = take("qzeros")
    if settings["quant_method"] == "awq":
        codes, zeros = (transposed(Unpacked(part, bits, _AWQ_ORDER)) for part in (words, zero_words))
    else:
        first_format = "gptq_v2" not in (settings.get("checkpoint_format"), settings.get("format"))
        codes = Unpacked(transposed(words), bits)
        zeros = transposed(Unpacked(zero_words, bits, increment=int(first_format)))
    group, shuffled = _group_size(settings.get("group_size"), codes), bool(settings.get("desc_act") and groups)
    return _checked(module, GroupCoded(codes, zeros, scales, bits, group, groups, shuffled), words, zero_words)


def _packed(module: str, take: Callable[[str], Recipe], groups: Recipe | None, settings: dict[str, Any]) -> Recipe:
    """compressed-tensors packs the codes along a row, and the zeros along a column."""
    bits, group, symmetric = _packed_scheme(settings)
    words, scales = [take("weight_packed")], Finite(take("weight_scale"))
    codes = Unpacked(words[0], bits)
    zeros: Recipe = MiddleCodes(scales.shape, bits)
    if not symmetric:
        words.append(take("weight_zero_point"))
        zeros = transposed(Unpacked(transposed(words[1]), bits))
        zeros = row_range(zeros, 0, min(codes.height, zeros.height))
    matrix = GroupCoded(codes, zeros, scales, bits, _group_size(group, codes), groups, groups is not None)
    return _checked(module, matrix, *words)


def _tile_scaled(weight: Recipe, scales: Recipe, settings: dict[str, Any]) -> Recipe:
    if scales.size in (1, weight.height):
        tile = (weight.height if scales.size == 1 else 1, weight.width)
    else:
        sizes = [settings.get("weight_block_size"), *(scheme.get("block_structure") for scheme in _schemes(settings))]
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
        elif leaf == "weight_packed" and settings.get("format") == "pack-quantized":
            rest.pop(f"{module}.weight_shape", None)
            rest[f"{module}.weight"] = _packed(module, take, rest.pop(f"{module}.weight_g_idx", None), settings)
        elif leaf.endswith("_blocks") and settings["quant_method"] == "mxfp4":
            stem = leaf.removesuffix("_blocks")
            rest[f"{module}.{stem}"] = mxfp4(take(leaf), take(f"{stem}_scales"))
        elif leaf == "weight" and recipe.dtype.name.startswith("float8"):
            scales = take("weight_scale_inv" if f"{name}_scale_inv" in rest else "weight_scale")
            rest[name] = _tile_scaled(recipe, scales, settings)
    return rest
