"""Rewrites a mixture of experts as QMoE."""

import functools
from dataclasses import dataclass

import numpy as np
from onnx_ir import Value

from olive_ext.common.privacy import import_onnxruntime
from olive_ext.graph.emit import MICROSOFT, Emitter
from olive_ext.graph.quantization.half_scales import widened
from olive_ext.graph.quantization.scheme import Scheme
from olive_ext.graph.quantization.sites import Site
from olive_ext.quant.blockwise import QuantizedWeight, Rescaled
from olive_ext.weights.joint import regrouped
from olive_ext.weights.recipe import Derived, Recipe

Stack = tuple[Site, QuantizedWeight]


@dataclass(frozen=True)
class _OnUpRows(Derived):
    """The second matrices' input scales, as a factor for each row of the first."""

    source: Recipe

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        return (2 * self.source.size,)

    def read(self, rows: range, columns: range) -> np.ndarray:
        expert, place = np.divmod(np.arange(columns.start, columns.stop), 2 * self.source.width)
        factors = self.source.read_rows(range(expert[0], expert[-1] + 1))[expert - expert[0], place // 2]
        return np.where(place % 2, factors, 1)[None]


@functools.cache
def _takes_accuracy_level() -> bool:
    """A release of ONNX Runtime from before that attribute refuses a model that has it."""
    runtime = import_onnxruntime()
    schemas = runtime.capi._pybind_state.get_all_operator_schema() if runtime else ()
    return all("accuracy_level" in schema.attributes for schema in schemas if schema.name == "QMoE")


def quantized_experts(e: Emitter, first: Stack, second: Stack, scheme: Scheme) -> Value:
    (site, gate_up), (down_site, down) = first, second
    node, x, provider = site.node, site.operand, scheme.provider
    if gate_up.input_scale:
        x = e("Mul", x, e.weight(f"{site.name}_input_scale", gate_up.input_scale))
    if down.input_scale:
        gate_up = Rescaled(gate_up.source, gate_up.spec, gate_up, _OnUpRows(down.input_scale))
    down = Rescaled(down.source, down.spec, down, factor=down_site.factor)
    inputs, zeros = [x, node.inputs[1]], []
    for own, quantized in ((site, gate_up), (down_site, down)):
        count = 2 if scheme.implies_zeros(own, quantized.spec) else 3
        names = (f"{own.name}_{suffix}" for suffix in (f"Q{quantized.spec.bits}", "scales", "zero_points")[:count])
        parts = zip(names, quantized.outputs, strict=False)
        codes, scales, *points = widened(e, [e.weight(name, regrouped(p, own.experts)) for name, p in parts], own.dtype)
        inputs += [codes, scales, node.inputs[own.slot + 1] if len(node.inputs) > own.slot + 1 else None]
        zeros += points
    settings = {name: attribute.value for name, attribute in node.attributes.items()}
    settings |= {"expert_weight_bits": down.spec.bits, "block_size": down.spec.block}
    if scheme.accuracy_level and _takes_accuracy_level():
        settings["accuracy_level"] = scheme.accuracy_level
    settings |= {"weights_prepacked": 0} if provider.kind == "cuda" else {}
    return e(f"{MICROSOFT}::QMoE", *inputs, None, None, None, *zeros, **settings)
