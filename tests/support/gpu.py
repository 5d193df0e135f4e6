"""The provider here that keeps a cache on its GPU: CUDA, or else WebGPU.

Tests are skipped without one, unless OLIVE_EXT_TEST_CUDA=1 or OLIVE_EXT_TEST_WEBGPU=1 names it.
"""

import os

import onnxruntime
import pytest

from olive_ext.hardware.devices import CannotStart, Device, gpus_for, located
from olive_ext.hardware.webgpu import register_plugin
from olive_ext.providers.table import CUDA, WEBGPU
from olive_ext.runtime.folder import read_folder
from support import checkpoints, decoding
from support.families import CASES
from support.providers import assert_right_on


def _is_here(provider):
    try:
        return located(Device(provider))
    except CannotStart:
        return None


_NAMED = [one for one in (CUDA, WEBGPU) if os.environ.get(f"OLIVE_EXT_TEST_{one.kind.upper()}")]
_FOUND = _NAMED or list(filter(_is_here, (CUDA, WEBGPU)))
GPU = (_FOUND or [WEBGPU])[0]
TARGET, INT4 = GPU.name.removesuffix("ExecutionProvider"), f"llama_v2_{GPU.kind}"
FLOAT16 = f"{INT4}_fp16"
needs_gpu = pytest.mark.skipif(not _FOUND, reason="needs CUDA or WebGPU")
needs_webgpu = pytest.mark.skipif(WEBGPU not in _FOUND[:1], reason="needs WebGPU")


def session(model, *, capture=False, **switches):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.enable_mem_pattern = 4, False
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    for name, value in switches.items():
        setattr(options, name, value)
    if GPU is CUDA:
        onnxruntime.preload_dlls()
        return onnxruntime.InferenceSession(model, options, [CUDA.name], enable_fallback=0)
    settings = register_plugin(onnxruntime, gpus_for(GPU)[0], capture=capture)
    options.add_provider_for_devices([d for d in onnxruntime.get_ep_devices() if d.ep_name == GPU.name][:1], settings)
    return onnxruntime.InferenceSession(model, options, enable_fallback=0)


def placed(opened):
    """The names of the nodes, by whether they are on the GPU."""
    found = {True: [], False: []}
    for part in opened.get_provider_graph_assignment_info():
        found[part.ep_name == GPU.name] += [node.name for node in part.get_nodes()]
    return found


def heavy_nodes_on_cpu(folder):
    """Those that read a weight or something made from one, and not only its shape."""
    spec = read_folder(folder).spec.graphs[0]
    graph, on_cpu = (
        decoding.graph_of(folder / spec.file),
        placed(session(folder / spec.file, capture=spec.capturable))[False],
    )
    heavy = {tensor.name for tensor in graph.initializer if tensor.external_data}
    for node in graph.node:
        if node.op_type != "Shape" and heavy.intersection(node.input):
            heavy.update(node.output)
    return [node.name for node in graph.node if node.name in on_cpu and heavy.intersection(node.output)]


def assert_right(folder, **options):
    model = assert_right_on(GPU.kind, folder, **options)
    assert heavy_nodes_on_cpu(folder) == []
    assert getattr(model._backend._stages[0], "_capture", False) == model.folder.spec.graphs[0].capturable
    return model


def made(case, **more):
    return checkpoints.make("source", CASES[case][0], **CASES[case][1] | more)
