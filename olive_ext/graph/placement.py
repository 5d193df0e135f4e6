"""Which values ONNX Runtime computes on the host beside a GPU, and what graph capture makes of that.

A capture records the GPU's work once and replays it, so nothing may be copied between host and device on the way.
Arithmetic on shapes runs on the host. Its results may only go where a kernel wants a host value, such as a Reshape's
shape, and only they may go there.
"""

from collections.abc import Iterator

import onnx_ir as ir

from olive_ext.graph.emit import Emitter, subgraphs_of

_SHAPE_READERS = ("Shape", "Size")
_SMALL_CONSTANT = 100
"""A node with a larger constant stays on the device."""
_HOST_INPUTS = {
    **dict.fromkeys(("Reshape", "Expand", "Tile", "Squeeze", "Unsqueeze", "Split", "CumSum", "Trilu", "TopK"), (1,)),
    **dict.fromkeys(("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd", "OneHot"), (1,)),
    **dict.fromkeys(("Pad", "Resize"), (1, 2, 3)),
    "Clip": (1, 2),
    "ConstantOfShape": (0,),
    "GroupQueryAttention": (6,),
    "Range": (0, 1, 2),
    "Slice": (1, 2, 3, 4),
}
_NOT_RECORDED = ("RNN", "GRU", "LSTM", "NonZero")
"""DirectML runs these outside its compiled graph, so a replay would leave them out."""
_UPLOAD = "olive_ext.upload"


class _Placement:
    def __init__(self, graph: ir.Graph) -> None:
        self.host: set[ir.Value] = set()
        self.scalars: set[ir.Value] = set()
        """The host's values that are known to have no axis."""
        self.uploads: list[tuple[ir.Node, int]] = []
        self.downloads: list[ir.Node] = []
        constants = set(graph.initializers.values())
        for node in graph:
            varying = {i: value for i, value in enumerate(node.inputs) if value is not None and value not in constants}
            wants_host = _HOST_INPUTS.get(node.op_type, ())
            if not varying:  # folded when the model is loaded
                constants.update(node.outputs)
            elif node.op_type in _SHAPE_READERS or self._is_shape_arithmetic(node, varying, wants_host):
                self.host.update(node.outputs)
                self.scalars.update(node.outputs if self._gives_scalar(node) else ())
            else:
                self.uploads += [
                    (node, i) for i, value in varying.items() if value in self.host and i not in wants_host
                ]
                self.downloads += [node for i, value in varying.items() if value not in self.host and i in wants_host]

    def _is_shape_arithmetic(self, node: ir.Node, varying: dict[int, ir.Value], wants_host: tuple[int, ...]) -> bool:
        tensors = (value.const_value for value in node.inputs if value is not None and value.const_value is not None)
        small = all(tensor.size <= _SMALL_CONSTANT and tensor.dtype != ir.DataType.FLOAT16 for tensor in tensors)
        return small and all(value in self.host and index not in wants_host for index, value in varying.items())

    def _gives_scalar(self, node: ir.Node) -> bool:
        def is_scalar(value: ir.Value | None) -> bool:
            tensor = value.const_value if value is not None else None
            return value in self.scalars or (tensor is not None and not len(tensor.shape))

        if node.op_type == "Gather":
            return is_scalar(node.inputs[1])
        return node.op_type in ("Add", "Sub", "Mul", "Max", "Min") and all(map(is_scalar, node.inputs))


def upload_lengths(model: ir.Model) -> None:
    """Make the device's own copy of each length that it computes with, by a Range of one number."""
    placement, e = _Placement(model.graph), Emitter(model.graph)
    copies: dict[ir.Value, ir.Value] = {}
    for node, index in placement.uploads:
        length = node.inputs[index]
        if length is not None and length in placement.scalars:
            if length not in copies:
                numbers = e.before(node)("Range", length, e("Add", length, 1), 1)
                with e.marked(_UPLOAD):
                    copies[length] = e("Reshape", numbers, [])
            node.replace_input_with(index, copies[length])


def remove_uploads(model: ir.Model) -> None:
    """Undo `upload_lengths`, so that the builder's blocks can be recognized again."""
    for node in model.graph.all_nodes():
        if _UPLOAD in node.metadata_props and node.inputs[0] is not None and (numbers := node.inputs[0].producer()):
            assert numbers.inputs[0] is not None
            node.outputs[0].replace_all_uses_with(numbers.inputs[0])


def capture_faults(model: ir.Model) -> Iterator[tuple[ir.Node, str]]:
    placement = _Placement(model.graph)
    for node, _ in placement.uploads:
        yield node, "mixes a shape with values on the GPU, which graph capture forbids"
    for node in placement.downloads:
        yield node, "takes a size from values on the GPU, which graph capture forbids"
    for node in model.graph:
        if subgraphs_of(node) or node.op_type in _NOT_RECORDED:
            yield node, "cannot be captured"
