"""A built decoder as stages of whole layers, each a model of its own with the cache of those layers."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import onnx_ir as ir

from olive_ext.errors import OliveExtError
from olive_ext.formats.derive import state_bytes
from olive_ext.formats.memory import MemoryProfile
from olive_ext.formats.spec import GraphSpec, StateSpec
from olive_ext.graph.genai import recorded_decoder
from olive_ext.layerwise.cut import Part, SegmentedGraph, inputs_of


class _Copy:
    """A graph made of copies of other graphs' nodes, whose values are known by name."""

    def __init__(self, like: ir.Model) -> None:
        self.graph = ir.Graph([], [], nodes=[], opset_imports=dict(like.opset_imports), name=like.graph.name)
        self.model = ir.Model(
            self.graph,
            ir_version=like.ir_version,
            producer_name=like.producer_name,
            producer_version=like.producer_version,
            metadata_props=dict(like.metadata_props),
        )
        self.values: dict[str | None, ir.Value] = {}

    def value(self, old: ir.Value) -> ir.Value:
        """One that no copied node makes is a weight or an input."""
        if old.name not in self.values:
            new = ir.Value(name=old.name, shape=old.shape, type=old.type, const_value=old.const_value)
            self.values[old.name] = new
            self.graph.register_initializer(new) if old.is_initializer() else self.graph.inputs.append(new)
        return self.values[old.name]

    def add(self, nodes: Iterable[ir.Node]) -> None:
        for node in nodes:
            if node.outputs[0].name in self.values:
                continue
            inputs = [None if value is None else self.value(value) for value in node.inputs]
            outputs = [ir.Value(name=value.name, shape=value.shape, type=value.type) for value in node.outputs]
            facts = {"name": node.name, "metadata_props": dict(node.metadata_props)}
            self.graph.append(ir.Node(node.domain, node.op_type, inputs, node.attributes, outputs=outputs, **facts))  # type: ignore[arg-type]
            self.values |= {value.name: value for value in outputs if value.name}


class Layers:
    def __init__(self, model: ir.Model, spec: GraphSpec) -> None:
        section = recorded_decoder(model)
        if section is None:
            raise OliveExtError("Only a decoder of a family with a builder can be split.")
        self._graph, self._model = SegmentedGraph(model, every_output=True), model
        segment_of = {node: segment for segment, nodes in enumerate(self._graph.segments) for node in nodes}
        self._depth: int = section["decoder"]["num_hidden_layers"]
        outputs, self._memory = {value.name: value for value in model.graph.outputs}, spec.memory
        by_start: dict[int, list[StateSpec]] = {}
        start = borrowed = 0
        for state in spec.states:
            value = outputs[state.output]
            own = segment_of[value.producer()]  # type: ignore[index]
            start = own if own > borrowed else start  # layers that share a cache stay together
            readers = (segment_of.get(node, 0) for node in value.consumers())
            borrowed = max([borrowed, *(segment for segment in readers if segment > own)])
            by_start.setdefault(start, []).append(state)
        self._states, self.count = list(by_start.values()), len(by_start)
        """The last of them stands for all layers from the first that lends its cache."""
        self._starts = [1, *list(by_start)[1:], len(self._graph.segments)]
        self._layers = [self._part(layer, layer + 1) for layer in range(self.count)]

    def _part(self, start: int, stop: int) -> Part:
        """What depends only on the inputs, such as lengths and masks, is computed again by each stage."""
        segmented, later = self._graph, self._starts[stop]
        nodes = [node for segment in segmented.segments[self._starts[start] : later] for node in segment]
        needed = {value for node in nodes for value in inputs_of(node)}
        for node in reversed(segmented.segments[0]):
            if needed.intersection(node.outputs):
                needed.update(inputs_of(node))
                nodes.insert(0, node)
        handed = segmented.read_from(later) - {value for node in segmented.segments[0] for value in node.outputs}
        return segmented.part(nodes, {*handed, *self._model.graph.outputs})

    def memory(self, start: int, stop: int) -> MemoryProfile:
        constants = {value for part in self._layers[start:stop] for value in part.initializers}
        weights = sum(value.const_value.nbytes for value in constants if value.const_value is not None)
        own = [state for states in self._states[start:stop] for state in states]
        cache, recurrent = (state_bytes(state for state in own if state.rewindable is kind) for kind in (True, False))
        return replace(self._memory, weights=weights, cache=cache, recurrent=recurrent)

    def span(self, start: int, stop: int) -> range:
        """The model's own numbers of those layers."""
        return range(start, self._depth if stop == self.count else stop)

    def stage(self, start: int, stop: int) -> ir.Model:
        part, copy = self._part(start, stop), _Copy(self._model)
        caches = {state.input for states in self._states[start:stop] for state in states if state.rewindable}
        others = {state.input for states in (*self._states[:start], *self._states[stop:]) for state in states}
        for value in part.inputs:
            if value.name in others:  # only its length is read, which all layers share
                copy.values[value.name] = copy.value(next(own for own in part.inputs if own.name in caches))
        copy.add(part.nodes)
        copy.graph.outputs.extend(map(copy.value, part.outputs))
        for value in (*copy.graph.inputs, *copy.graph.outputs):
            if value.shape is None:
                value.shape = ir.Shape(["batch_size", "sequence_length", None])
        return copy.model


def rejoined(stages: Sequence[ir.Model]) -> ir.Model:
    copy = _Copy(stages[0])
    for stage in stages:
        copy.add(stage.graph)
    handed = {value.name for stage in stages for value in stage.graph.inputs}
    outputs = (value for stage in stages for value in stage.graph.outputs)
    copy.graph.outputs.extend(copy.value(value) for value in outputs if value.name not in handed)
    return copy.model
