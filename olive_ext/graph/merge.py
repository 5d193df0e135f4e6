"""Merges a decoder and its with-past twin behind `use_cache_branch`, in the form that Optimum's classes run."""

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType, Value

from olive_ext.errors import OliveExtError, some
from olive_ext.formats.derive import state_output
from olive_ext.formats.spec import USE_CACHE_BRANCH
from olive_ext.graph.emit import Emitter, recipe_of
from olive_ext.weights.compare import Comparer
from olive_ext.weights.recipe import Recipe
from olive_ext.weights.skeleton import Weight


def takes_past(model: ir.Model) -> bool:
    return any(state_output(value.name) for value in model.graph.inputs)


def free_head_size(model: ir.Model) -> None:
    """Lets the empty cache of the first step, which no branch reads, have heads of any size."""
    for value in model.graph.inputs:
        if state_output(value.name) and value.shape is not None:
            value.shape = ir.Shape([*value.shape[:-1], "head_size"])


def _either(name: str, first: Value, second: Value | None) -> Value:
    """A value that either of the two fits."""
    shape = first.shape
    if second is not None and first.type != second.type:
        raise OliveExtError(f"'{name}' is {first.dtype} in one decoder and {second.dtype} in the other.")
    if second is not None and shape != second.shape:
        pairs = (
            zip(shape, second.shape, strict=True) if shape and second.shape and len(shape) == len(second.shape) else ()
        )
        dims = [a if a == b or (b == 1 and not isinstance(a, int)) else f"{name}_{i}" for i, (a, b) in enumerate(pairs)]
        shape = ir.Shape(dims) if dims else None
    return Value(name=name, type=first.type, shape=shape)


def _stand_in(e: Emitter, output: Value) -> Value:
    """An empty tensor for an output that only the first step gives, such as the encoder's keys."""
    dims = list(output.shape or ())
    free = [index for index, size in enumerate(dims) if not isinstance(size, int)]
    if not free or output.dtype is None:
        raise OliveExtError(f"Only the decoder without past gives '{output.name}', which cannot be left empty.")
    shape = [size if isinstance(size, int) else int(index != free[0]) for index, size in enumerate(dims)]
    empty = e("Constant", value=ir.Tensor(np.zeros(shape, output.dtype.numpy())))
    empty.type = output.type
    return empty


class _Pool:
    """The merged graph's weights, each stored once."""

    def __init__(self, e: Emitter, comparer: Comparer) -> None:
        self.e, self.comparer = e, comparer
        self.by_recipe: dict[Recipe, Value] = {}
        self.unsampled: dict[object, list[Value]] = {}
        self.by_sample: dict[object, list[Value]] = {}
        self.saved_bytes = 0

    def _find(self, weight: Weight) -> Value | None:
        recipe, kind = weight.recipe, (weight.dtype, weight.shape.numpy())
        if recipe in self.by_recipe or kind not in self.unsampled:
            return self.by_recipe.get(recipe)
        while self.unsampled[kind]:
            value = self.unsampled[kind].pop()
            self.by_sample.setdefault((kind, self.comparer.fingerprint(_recipe(value))), []).append(value)
        likely = self.by_sample.get((kind, self.comparer.fingerprint(recipe)), ())
        return next((value for value in likely if self.comparer.confirm(_recipe(value), recipe)), None)

    def take(self, name: str, weight: Weight, *, search: bool) -> Value:
        if search and (found := self._find(weight)) is not None:
            self.saved_bytes += weight.recipe.nbytes
            return found
        value = Value(name=self.e.fresh(name), shape=weight.shape, type=ir.TensorType(weight.dtype))
        value.const_value = Weight(weight.recipe, value.name or "", weight)
        self.e.root.register_initializer(value)
        self.by_recipe[weight.recipe] = value
        self.unsampled.setdefault((weight.dtype, weight.shape.numpy()), []).append(value)
        return value


def _recipe(value: Value) -> Recipe:
    recipe = recipe_of(value)
    assert recipe is not None
    return recipe


def _as_branch(graph: ir.Graph, prefix: str, inputs: dict[str, Value], pool: _Pool, *, search: bool) -> None:
    for value in [value for value in graph.inputs if not value.is_initializer()]:
        value.replace_all_uses_with(inputs[value.name or ""])
    graph.inputs.clear()
    for name, value in list(graph.initializers.items()):
        if isinstance(value.const_value, Weight):
            value.replace_all_uses_with(pool.take(name, value.const_value, search=search))
            del graph.initializers[name]
    for inner in (graph, *graph.subgraphs()):
        for value in [*inner.inputs, *inner.initializers.values(), *(v for node in inner for v in node.outputs)]:
            if value.name:
                value.name = f"{prefix}/{value.name}"
    graph.name = prefix


def merge(first: ir.Model, later: ir.Model, comparer: Comparer, *, strict: bool) -> tuple[ir.Model, int]:
    """The merged model, which consumes the two, and the bytes of weights that they share."""
    if first.opset_imports.get("") != later.opset_imports.get(""):
        raise OliveExtError("The two decoders have different opsets. Export them together.")
    outputs, later_outputs = ({value.name or "": value for value in model.graph.outputs} for model in (first, later))
    if extra := [name for name in later_outputs if name not in outputs]:
        raise OliveExtError(f"Only the decoder with past gives {some(extra)}, so the two are not a pair.")
    if (missing := [name for name in outputs if name not in later_outputs]) and strict:
        raise OliveExtError(
            f"The decoder with past lacks the outputs {some(missing, 2)}. That is usual for an encoder-decoder model: "
            "set 'strict' to false."
        )
    own, later_own = ({v.name or "": v for v in m.graph.inputs if not v.is_initializer()} for m in (first, later))
    inputs = {name: _either(name, value, later_own.get(name)) for name, value in own.items()}
    inputs |= {name: _either(name, value, None) for name, value in later_own.items() if name not in inputs}
    switch = Value(name=USE_CACHE_BRANCH, type=ir.TensorType(DataType.BOOL), shape=ir.Shape([1]))
    results = [_either(name, value, later_outputs.get(name)) for name, value in outputs.items()]

    filler = Emitter(later.graph)
    for model, given in ((first, outputs), (later, later_outputs)):
        e = filler if model is later else Emitter(model.graph)
        values = [given[name] if name in given else _stand_in(e, outputs[name]) for name in outputs]
        for index, value in enumerate(values):
            if value.producer() is None:  # a branch cannot hand on a value of the outer graph as it is
                values[index] = e("Identity", value)
                values[index].type = value.type
        model.graph.outputs[:] = values

    opsets = {**later.opset_imports, **first.opset_imports}
    graph = ir.Graph([*inputs.values(), switch], [], nodes=[], opset_imports=opsets, name="merged")
    pool = _Pool(Emitter(graph), comparer)
    _as_branch(first.graph, "no_past", inputs, pool, search=False)
    _as_branch(later.graph, "with_past", inputs, pool, search=True)
    branches = [ir.AttrGraph("then_branch", later.graph), ir.AttrGraph("else_branch", first.graph)]
    graph.append(ir.Node("", "If", [switch], branches, outputs=results, name="optimum::if"))
    graph.outputs.extend(results)
    merged = ir.Model(graph, ir_version=max(first.ir_version, later.ir_version, 4), producer_name=first.producer_name)
    merged.metadata_props.update(first.metadata_props)
    return merged, pool.saved_bytes
