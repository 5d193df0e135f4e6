"""What the finished model needs to run, beside what this machine has."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from olive_ext.common.units import MIB, format_size
from olive_ext.errors import OliveExtError
from olive_ext.formats.memory import USUAL_CONTEXT, Needs, prompt_step, setting
from olive_ext.graph.genai import recorded_decoder
from olive_ext.hardware.gpus import Gpu
from olive_ext.hardware.machine import Supply
from olive_ext.layerwise.stages import cache_bytes, fixed_bytes
from olive_ext.providers import CUDA, Provider
from olive_ext.runtime.folder import STAGES
from olive_ext.transforms.base import LazyModel
from olive_ext.transforms.splitting import Splitter

_USABLE = 0.9
"""Of a device's memory. The driver and the desktop take some."""


@dataclass(frozen=True)
class Split:
    budgets: list[int]
    devices: list[str]


@dataclass(frozen=True)
class Running:
    context: int
    batch: int
    weights: int
    kv_cache: int
    working: int
    """For the largest step of a prompt as long as the context."""
    supply: Supply | None
    """None if this machine has no device of the kind."""
    split: Split | None = None
    """A way to spread a model that does not fit one device."""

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
        if self.split:
            budgets = ",".join(f"{budget // MIB}MiB" for budget in self.split.budgets)
            return (
                f"{need}, but {has}. It fits in stages: build it with `olive-ext run --split {budgets}`, "
                f"and run it with `--devices {','.join(self.split.devices)}`."
            )
        return f"{need}, and {has}." if self.fits else f"{need}, but {has}: use a shorter context or another machine."


def _proposed_split(lazy_model: LazyModel, cards: Sequence[Gpu], ram: Supply, context: int, batch: int) -> Split | None:
    """The fewest devices that hold the model, with the CPU last."""
    devices = [*((f"cuda:{gpu.index}", gpu.memory) for gpu in cards), ("cpu", ram.bytes)]
    budgets = [int(_USABLE * memory) // MIB * MIB for _, memory in devices]
    try:
        splitter, usual = Splitter(lazy_model, context, batch), Splitter(lazy_model, None, 1)
    except OliveExtError:
        return None
    for count in range(2, len(devices) + 1):
        try:
            ranges = splitter.ranges(budgets[:count])
        except OliveExtError:
            continue
        if (context, batch) != (usual.context, 1):  # --split counts the usual cache, and must cut in the same places
            budgets = [-(-usual.need(*layers) // MIB) * MIB for layers in ranges]
        return Split(budgets[:count], [name for name, _ in devices[:count]])
    return None


def running_need(
    lazy_model: LazyModel, provider: Provider, ram: Supply, gpus: list[Gpu], context: int | None, batch: int
) -> Running:
    model, in_stages = (
        max(lazy_model.graphs.values(), key=lambda graph: len(graph.graph.inputs)),
        STAGES in lazy_model.companions,
    )
    config = lazy_model.attributes | (recorded_decoder(model) or {})
    longest = setting(config, "context_length", "max_position_embeddings", "n_positions", default=512)
    context = context or min(longest, USUAL_CONTEXT)
    graphs = list(lazy_model.graphs.values()) if in_stages else [model]
    caches = [value for graph in graphs for value in graph.graph.inputs if "past" in (value.name or "")]
    item = int(caches[0].dtype.itemsize) if caches and caches[0].dtype else 4
    # Only CUDA's fused attention does without the whole matrix of scores.
    flash = provider is CUDA and not any(node.op_type == "Softmax" for node in model.graph.all_nodes())
    needs = Needs.of(config, lazy_model.weight_bytes, cache_bytes(caches), item, flash=flash)
    step = min(prompt_step(provider.genai_name, context), context) if recorded_decoder(model) else context
    logits = graphs[-1].graph.outputs[0]
    every_position = logits.shape is not None and len(logits.shape) > 2 and logits.shape[1] != 1
    working = needs.working(batch * step, context) + batch * fixed_bytes(logits) * (step if every_position else 1)
    working += needs.on(provider.genai_name).weights - needs.weights
    usable = [gpu for gpu in gpus if provider is not CUDA or gpu.vendor == "NVIDIA"]
    supply = (Supply(usable[0].memory, usable[0].name) if usable else None) if provider.is_gpu else ram
    if in_stages and supply and provider.is_gpu:
        supply = Supply(sum(gpu.memory for gpu in usable) + ram.bytes, "this machine, with all its GPUs and its RAM,")
    running = Running(context, batch, needs.weights, batch * context * needs.cache, working, supply)
    if provider is CUDA and usable and not running.fits and not in_stages:
        return replace(running, split=_proposed_split(lazy_model, usable, ram, context, batch))
    return running
