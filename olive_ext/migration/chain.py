"""Walks a workflow's passes in order, and writes the streaming ones that take their place."""

from collections.abc import Mapping, Sequence
from typing import Any

from olive_ext.migration import quantizers
from olive_ext.migration.stock_pass import KEPT, STORAGE, StockPass
from olive_ext.transforms.model_builder import BITS, EMBEDDING_NODES, is_off
from olive_ext.transforms.registry import TRANSFORMS, TWINS

BUILDER, CONVERSION, QUANTIZATION = "StreamingModelBuilder", "StreamingOnnxConversion", "StreamingQuantization"
_EXPORTS = ("modelbuilder", "onnxconversion", "optimumconversion")
_PAIR = {"decoder_model", "decoder_with_past_model"}
_SHARING = ("tiewordembeddings", "shareembeddinglmhead")
Entry = dict[str, Any]


class Chain:
    def __init__(self, data_configs: Mapping[str, Any], *, from_checkpoint: bool) -> None:
        self.data_configs, self.from_checkpoint = data_configs, from_checkpoint
        self.entries: dict[str, Entry] = {}
        self._waiting: list[StockPass] = []
        """Passes on the PyTorch model, whose work is done after the export."""
        self._quantization: Entry = {}
        self._built = False
        """Whether a streaming pass has exported the model."""

    @property
    def _last(self) -> Entry:
        return list(self.entries.values())[-1]

    def _keep(self, stock: StockPass, why: str = "") -> None:
        ours = stock.kind in TRANSFORMS
        stock.fate = KEPT if ours else f"stays Olive's own, and needs the memory that it did{why}"
        self._built |= stock.kind in (BUILDER.lower(), CONVERSION.lower())
        self.entries[stock.name] = {"type": stock.type, **stock.left}
        stock.left = {}

    def _twin(self, stock: StockPass, kind: str, options: Entry) -> None:
        stock.fate = stock.fate or f"becomes {kind}"
        self.entries[stock.name] = {"type": kind, **options}

    def _builder(self, stock: StockPass) -> None:
        extra = stock.left.pop("extra_options", None) or {}
        if not isinstance(extra, dict):
            raise stock.refusal("its 'extra_options' must be an object, in braces.")
        stock.left |= extra
        if not is_off(stock.left.get("enable_cuda_graph")):
            stock.take("enable_cuda_graph", "dropped: our CUDA graphs cannot be captured, which changes only speed")
        quantization, self._quantization = self._quantization, {}
        if quantization:
            for option in ("algo_config", "block_size", "is_symmetric", "op_types_to_quantize", "nodes_to_exclude"):
                for spelling in (option, f"int4_{option}"):
                    stock.take(spelling, "dropped: the passes before have quantized the weights, as in Olive")
        options = stock.carry()
        if "prune_lm_head" not in options:
            stock.fates.append(
                ("prune_lm_head (unset, so false)", "kept; true is faster, if no evaluator scores prompts")
            )
        if quantization and options.get("precision", "fp32") not in BITS:
            self._quantization = quantization
        elif quantization:
            options["precision"] = f"int{quantization.pop('bits')}"
            options |= {f"int4_{name}": quantization.pop(name) for name in ("block_size", "is_symmetric")}
            options["quantization"] = quantization
        elif options.get("precision") in BITS:
            stock.fate = f"becomes {BUILDER}, which rounds by another method, and quantizes the embedding too"
            if options.get("int4_algo_config", "default") == "default" and options["precision"] == "int4":
                stock.fates.append(("the head", "gets 8 bits; see 'quantization' in docs/passes.md"))
        self._twin(stock, BUILDER, options)

    def _optimum_conversion(self, stock: StockPass) -> None:
        parts = stock.take("components", "decoder_pair, if they are a pair") or []
        extra = stock.take("extra_args", "dropped: they steer Optimum's exporter, which does not run") or {}
        if set(parts) - {*_PAIR, "model", "decoder_model_merged"} or set(extra) - {
            "legacy",
            "no_post_process",
            "monolith",
        }:
            raise stock.refusal("only Optimum can export those components, or with those 'extra_args'.")
        options: Entry = {"decoder_pair": True} if set(parts) >= _PAIR or extra.get("legacy") else {}
        options |= {"torch_dtype": "float16"} if stock.take("fp16", "torch_dtype", False) else {}
        self._conversion(stock, options)

    def _conversion(self, stock: StockPass, options: Entry) -> None:
        stock.fates.append(("logits for every position", "all_logits; false is faster for generating"))
        self._twin(stock, CONVERSION, options | stock.carry() | {"all_logits": True})

    def _export(self, stock: StockPass) -> None:
        self._quantization = quantizers.before_export(self._waiting, self.data_configs)
        self._waiting, self._built = [], True
        if stock.kind == "modelbuilder":
            self._builder(stock)
        elif stock.kind == "optimumconversion":
            self._optimum_conversion(stock)
        else:
            self._conversion(stock, {})

    def _quantize_now(self) -> None:
        if self._quantization:
            name = next(
                name for n in range(len(self.entries) + 1) if (name := "_" * n + "quantize") not in self.entries
            )
            self.entries[name], self._quantization = {"type": QUANTIZATION, **self._quantization}, {}

    def _eight_bit_embedding(self, stock: StockPass) -> None:
        last = self._last
        if last["type"] == BUILDER and last.get("precision") in BITS:
            last["quantization"] = last.get("quantization", {}) | {"embedding_bits": 8, "head_bits": 8}
        elif last["type"] == QUANTIZATION:
            last |= {"embedding_bits": 8, "head_bits": 8}
        else:
            self.entries[f"{stock.name}_embedding"] = {
                "type": QUANTIZATION,
                "bits": 8,
                "nodes_to_include": [EMBEDDING_NODES],
            }

    def _surgeries(self, stock: StockPass) -> None:
        surgeries, others = stock.left.pop("surgeries", None) or [], []
        if not isinstance(surgeries, list) or not all(isinstance(one, dict) for one in surgeries):
            raise stock.refusal("its 'surgeries' must be a list of objects.")
        for surgery in surgeries:
            surgeon = str(surgery.get("surgeon"))
            if surgeon.lower() in _SHARING and len(surgery) == 1:
                fate = "not needed: a tied embedding always reads the head's bytes, and an untied one keeps its own"
            elif surgeon.lower() == "quantizeembeddingint8" and len(surgery) == 1:
                fate = "the embedding gets 8 bits, and so does the head"
                self._eight_bit_embedding(stock)
            else:
                fate = "stays Olive's own; it now meets our graph, whose nodes have other names"
                others.append(surgery)
            stock.fates.append((surgeon, fate))
        if others or self._last["type"].lower() not in TRANSFORMS:
            stock.left["surgeries"] = others
            return self._keep(stock)
        stock.fate = "is done by the pass before"
        stock.take("remove_duplicate_initializers", "not needed: equal weights are stored once")
        self._last.update(stock.carry(*STORAGE))
        stock.require_done()

    def add(self, stock: StockPass, later: Sequence[StockPass]) -> None:
        kind = stock.kind
        if kind not in ("orttransformersoptimization", "optimummerging"):
            self._quantize_now()
        if kind in ("capturesplitinfo", "splitmodel"):
            raise stock.refusal("StreamingSplitModel cuts by each device's memory. Remove it, and build with --split.")
        # A rotation matters where activations are quantized too.
        rotates = kind == "quarot" and any(one.kind.endswith("staticquantization") for one in later)
        if kind in quantizers.BEFORE_EXPORT and self.from_checkpoint and not self._built and not rotates:
            self._waiting.append(stock)
        elif kind in _EXPORTS and self.from_checkpoint and not self._built:
            self._export(stock)
        elif self._waiting:
            raise self._waiting[0].refusal(f"its work is done at the export, and '{stock.name}' stands between.")
        elif kind in quantizers.AFTER_EXPORT:
            self._twin(stock, QUANTIZATION, quantizers.after_export(stock))
        elif kind == "graphsurgeries" and self._built:
            self._surgeries(stock)
        elif kind in _EXPORTS:
            self._keep(stock, ", since only Olive can open its input")
        elif kind in TWINS:
            self._twin(stock, TWINS[kind], stock.carry())
        else:
            self._keep(stock)

    def finish(self) -> dict[str, Entry]:
        if self._waiting:
            raise self._waiting[0].refusal(
                "it gives a PyTorch model, and the streaming passes write ONNX. Add ModelBuilder."
            )
        self._quantize_now()
        return self.entries
