"""What the finished model needs to run, beside what this machine has."""

from dataclasses import dataclass

import onnx_ir as ir

from olive_ext.graph.genai import DEFAULT_LENGTH, recorded_decoder
from olive_ext.graph.providers import CUDA, Provider
from olive_ext.preflight.gpus import Gpu
from olive_ext.preflight.machine import Supply
from olive_ext.steps.base import Draft
from olive_ext.units import MIB, format_size

_RUNTIME = 150 * MIB


@dataclass(frozen=True)
class Running:
    context: int
    batch: int
    weights: int
    kv_cache: int
    working: int
    """For a prompt as long as the context."""
    supply: Supply | None
    """None if this machine has no device of the kind."""

    @property
    def total(self) -> int:
        return self.weights + self.kv_cache + self.working

    @property
    def fits(self) -> bool:
        return self.supply is not None and self.total <= self.supply.bytes

    @property
    def verdict(self) -> str:
        need = f"Running the model takes about {format_size(self.total)} at a context of {self.context}"
        if self.supply is None:
            return f"{need}. This machine has no GPU for it, so it is built for another."
        has = f"{self.supply.name} has {format_size(self.supply.bytes)}"
        return f"{need}, and {has}." if self.fits else f"{need}, but {has}: use a shorter context or another machine."


def _fixed_size(value: ir.Value) -> int:
    """The bytes of a value for each step along its free axes."""
    size = int(value.dtype.itemsize) if value.dtype else 4
    for length in value.shape or ():
        size *= length if isinstance(length, int) else 1
    return size


def running_need(
    draft: Draft, provider: Provider, ram: Supply, gpus: list[Gpu], context: int | None, batch: int
) -> Running:
    model = max(draft.graphs.values(), key=lambda graph: len(graph.graph.inputs))
    config, recorded = draft.attributes, recorded_decoder(model) or {}
    longest = recorded.get("context_length") or config.get("max_position_embeddings") or config.get("n_positions")
    context = context or min(longest or 512, DEFAULT_LENGTH)
    caches = [value for value in model.graph.inputs if "past" in (value.name or "")]
    hidden = config.get("hidden_size") or config.get("n_embd") or config.get("d_model") or 1024
    item = int(caches[0].dtype.itemsize) if caches and caches[0].dtype else 4
    per_token = item * (3 * (config.get("intermediate_size") or 4 * hidden) + 4 * hidden) + 4 * 4 * hidden
    # Only CUDA's fused attention does without the whole matrix of scores.
    flash = provider is CUDA and not any(node.op_type == "Softmax" for node in model.graph.all_nodes())
    per_token += 0 if flash else item * (config.get("num_attention_heads") or hidden // 64) * context
    logits = model.graph.outputs[0]
    every_position = logits.shape is not None and len(logits.shape) > 2 and logits.shape[1] != 1
    working = batch * (context * per_token + _fixed_size(logits) * (context if every_position else 1))
    usable = [gpu for gpu in gpus if provider is not CUDA or gpu.vendor == "NVIDIA"]
    supply = (Supply(usable[0].memory, usable[0].name) if usable else None) if provider.is_gpu else ram
    kv_cache = batch * context * sum(map(_fixed_size, caches))
    return Running(context, batch, draft.weight_bytes, kv_cache, working + _RUNTIME, supply)
