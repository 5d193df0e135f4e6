"""Olive's quantization passes, as options of StreamingQuantization."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from olive_ext.migration.stock_pass import KEPT, STORAGE, StockPass
from olive_ext.quant.blockwise import BLOCK_SIZES
from olive_ext.transforms.model_builder import our_node_names
from olive_ext.transforms.quantization import StreamingQuantization

BEFORE_EXPORT = ("quarot", "selectivemixedprecision", "gptq", "rtn")
"""These work on the PyTorch model."""
AFTER_EXPORT = {
    "onnxblockwisertnquantization": (128, True),
    "onnxmatmul4quantizer": (32, True),
    "onnxkquantquantization": (32, False),
}
"""Each with its default block size and symmetry."""
_SCORED = ("kld_gradient", "snr", "snr_relative", "iqe", "iqe_relative")
_HEAD, _EMBEDDING = "lm_head", "model.embed_tokens"
_ROUNDING = "by another method: each block tries nine scales, after the columns are evened out"


def _bits(stock: StockPass, value: Any) -> int:
    if str(value) not in ("4", "8"):
        raise stock.refusal(f"it asks for {value} bits, and the streaming passes write 4 or 8.")
    return int(value)


def _block(stock: StockPass, value: Any) -> int:
    if str(value) not in map(str, BLOCK_SIZES):
        raise stock.refusal(f"it asks for groups of {value}, and the streaming passes write 16, 32, 64 or 128.")
    return int(value)


def _apply_override(stock: StockPass, pattern: str, settings: Any, options: dict[str, Any]) -> None:
    for key, value in settings.items() if isinstance(settings, dict) else [("settings", settings)]:
        if key == "bits" and _bits(stock, value) > options["bits"]:
            options.setdefault("eight_bit_nodes", []).append(pattern)
        elif key == "group_size" and _block(stock, value) > options["block_size"]:
            options.setdefault("block_size_by_node", {})[pattern] = value
        elif value != options.get({"group_size": "block_size", "symmetric": "is_symmetric"}.get(key, key)):
            raise stock.refusal(
                f"it sets '{key}' to {value} for {pattern}, and one matrix can only get more bits or longer blocks."
            )


def _mixed_precision(stock: StockPass) -> tuple[dict[str, Any], int]:
    """The options, which overrule the quantizer's own as they do in Olive, and the head's bits."""
    algorithm = str(stock.left.get("algorithm")).lower()
    options: dict[str, Any] = {"bits": _bits(stock, stock.take("bits", KEPT, 4))}
    high = _bits(stock, stock.take("high_bits", "the bits of the chosen matrices and of the head", 8))
    mixes = high > options["bits"]
    if algorithm in _SCORED:
        stock.take("algorithm", "by another method: each matrix's effect on the KL divergence is measured, forwards")
        ratio = stock.typed("ratio", stock.take("ratio", "eight_bit_share, which is the rest"), float)
        if not 0 < ratio < 1:
            raise stock.refusal("its 'ratio' must lie between 0 and 1.")
        options["block_size"] = _block(stock, stock.take("group_size", KEPT, 128))
        options["is_symmetric"] = stock.take("sym", KEPT, False)
        options |= {"eight_bit_share": round(1 - ratio, 6)} if mixes else {}
    elif algorithm in ("k_quant_last", "k_quant_down", "k_quant_mixed"):
        stock.take("algorithm", "the same matrices get 8 bits")
        options |= {"eight_bit_layers": algorithm} if mixes and algorithm != "k_quant_last" else {}
        for option in ("ratio", "group_size", "sym"):
            stock.take(option, f"dropped: Olive ignores it with {algorithm} too")
    else:
        raise stock.refusal(f"Olive 0.13 has no algorithm '{algorithm}'.")
    stock.take("high_group_size", "replaced: 8-bit matrices get the longest block that is exact enough")
    stock.take("high_sym", "replaced: one symmetry holds for all matrices")
    stock.take("kld_memory_mode", "dropped: memory stays flat without it")
    stock.fate = "becomes the choice of 8-bit matrices"
    return options, high


def _calibration(stock: StockPass, data_configs: Mapping[str, Any]) -> dict[str, Any]:
    stock.fate = "becomes calibration: GPTQ, with AWQ's column scales and clipping added at 4 bits"
    stock.take("damp_percent", "replaced: the damping follows the amount of text")
    stock.take("desc_act", "replaced: columns always go in order of activity, and need no g_idx")
    options: dict[str, Any] = {"calibration": ["awq", "clip", "gptq"]}
    tokens = StreamingQuantization.model_fields["calibration_tokens"].default
    data = stock.take("data_config", f"calibration_data; its first {tokens} tokens, or set calibration_tokens")
    if data is None:
        stock.fates.append(("data_config (unset, so WikiText-2)", "replaced by the shipped text; set calibration_data"))
    elif isinstance(data, dict) or data in data_configs:
        options["calibration_data"] = data
    else:
        raise stock.refusal(f"'data_configs' has no '{data}'.")
    return options


def _torch_quantizer(stock: StockPass, options: dict[str, Any], mixed: Mapping[str, Any], high: int | None) -> None:
    """The first quantizer takes the layers. A later one gets what is left: the head and the embedding."""
    first, own = "bits" not in options, {}
    for option, ours, default in (
        ("bits", "bits", 4),
        ("group_size", "block_size", 128),
        ("sym", "is_symmetric", False),
    ):
        value = stock.peek(option, default)
        if mixed.get(ours, value) != value:
            fate = f"overruled by the mixed precision's {mixed[ours]}, as in Olive"
        elif first or option == "bits":
            fate = KEPT if first else "for the head and the embedding"
        else:
            fate = KEPT if options[ours] == value else f"replaced by {options[ours]}, which the layers have"
        own[ours] = mixed.get(ours, stock.take(option, fate, default))
    bits = _bits(stock, own["bits"])
    if first:
        options |= own | dict(mixed) | {"bits": bits, "block_size": _block(stock, own["block_size"])}
        options["last_mlp_bits"] = bits
    overrides = stock.take("overrides", "head_bits, embedding_bits, eight_bit_nodes or block_size_by_node") or {}
    if not isinstance(overrides, dict) or not all(isinstance(one, dict) for one in overrides.values()):
        raise stock.refusal("its 'overrides' must give an object for each module.")
    ends = [("lm_head", _HEAD, "head_bits", high or bits), ("embeds", _EMBEDDING, "embedding_bits", bits)]
    for option, module, ours, usual in ends[: 1 if stock.kind == "gptq" else 2]:
        wanted, settings = stock.peek(option, False) and ours not in options, dict(overrides.get(module, {}))
        stock.take(option, f"{ours}; rounded without calibration" if wanted else "left to the other passes")
        if wanted:
            options[ours] = _bits(stock, settings.pop("bits", usual))
            _apply_override(stock, _node_pattern(module), settings, options)
    for module in (module for module in overrides if first and module not in (_HEAD, _EMBEDDING)):
        _apply_override(stock, _node_pattern(module), overrides[module], options)


def _node_pattern(module: str) -> str:
    return "/" + re.sub(r"\.(?!\d)", "/", module) + "/*"


def before_export(passes: Sequence[StockPass], data_configs: Mapping[str, Any]) -> dict[str, Any]:
    """What a run of such passes comes to. Empty if none of them quantizes."""
    options: dict[str, Any] = {}
    mixed: dict[str, Any] = {}
    high, last = None, None
    for stock in passes:
        if stock.kind == "quarot":
            stock.fate = "by another method: column scales tame outliers, and blocks gain nothing from a rotation"
            for option in ("seed", "rotate_mode"):
                stock.take(option, "dropped with the rotation")
        elif options and stock.kind != "rtn":
            raise stock.refusal("the model is quantized already by then, which Olive refuses too.")
        elif stock.kind == "selectivemixedprecision":
            mixed, high = _mixed_precision(stock)
        else:
            stock.fate, last = _ROUNDING, stock
            calibration = _calibration(stock, data_configs) if stock.kind == "gptq" else {}
            _torch_quantizer(stock, options, mixed, high)
            options |= calibration | ({"calibration": ["gptq"]} if calibration and options["bits"] == 8 else {})
        stock.require_done()
    if high and not last:
        raise passes[-1].refusal("mixed precision has no effect unless gptq or rtn follows it.")
    for ours, title in (("head_bits", "the head"), ("embedding_bits", "the embedding")):
        if last and ours not in options:
            options[ours] = 8
            last.fates.append((f"{title}, which no pass chose", "gets 8 bits, or the head's if the two are tied"))
    return options


def after_export(stock: StockPass) -> dict[str, Any]:
    block, symmetric = AFTER_EXPORT[stock.kind]
    bits, stock.fate = _bits(stock, stock.take("bits", KEPT, 4)), f"becomes StreamingQuantization, {_ROUNDING}"
    options = {"bits": bits, "block_size": _block(stock, stock.take("block_size", KEPT, block))}
    options |= {"is_symmetric": stock.take("is_symmetric", KEPT, symmetric), "head_bits": bits, "last_mlp_bits": bits}
    options |= {"embedding_bits": 8} | stock.carry("accuracy_level", "axis", *STORAGE)
    stock.fates.append(("the embedding", "gets 8 bits, or the head's if the two are tied"))
    lists: dict[str, Any] = {
        option: [ours for name in names for ours in our_node_names(str(name))]
        for option in ("nodes_to_include", "nodes_to_exclude")
        if (names := stock.take(option, "kept, by our graph's names"))
    }
    by_node = stock.take("customized_weight_config", "head_bits, eight_bit_nodes or block_size_by_node") or {}
    for name, settings in by_node.items():
        if name.startswith("/lm_head/") and isinstance(settings, dict):
            settings = dict(settings)
            options["head_bits"] = _bits(stock, settings.pop("bits", bits))
        for ours in our_node_names(name):
            _apply_override(stock, ours, settings, options)
    stock.require_done()
    return options | lists
