"""The parts of a graph that older releases of ONNX Runtime lack, crash on or silently get wrong."""

from collections.abc import Iterable
from typing import Any

from olive_ext.errors import OliveExtError
from olive_ext.providers.table import CUDA, Provider

EXPERTS, _UNNORMALIZED = "experts", "experts with unnormalized shares"
_RECURRENT, _SHARED = "recurrent layers", "shared caches"
_SINCE = {_RECURRENT: (1, 26), _SHARED: (1, 31), _UNNORMALIZED: (1, 32)}
_SINCE_ON_CUDA = _SINCE | {EXPERTS: (1, 28)}
"""Before that, CUDA gave every expert the activation of gpt-oss."""


def needs_of(nodes: Iterable[Any]) -> tuple[str, ...]:
    """Of onnx's NodeProtos."""
    found = set()
    for node in nodes:
        if node.op_type in ("MoE", "QMoE"):
            found.add(EXPERTS)
        if node.op_type == "MoE" and not any(a.i for a in node.attribute if a.name == "normalize_routing_weights"):
            found.add(_UNNORMALIZED)
        if node.op_type in ("LinearAttention", "CausalConvWithState"):
            found.add(_RECURRENT)
        if node.op_type == "GroupQueryAttention" and len(node.output) == 1:
            found.add(_SHARED)
    return tuple(sorted(found))


def release_of(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")[:2]))


def require_runtime(needs: Iterable[str], provider: Provider, version: str) -> None:
    since = _SINCE_ON_CUDA if provider is CUDA else _SINCE
    oldest, need = max(((since[need], need) for need in needs if need in since), default=((0, 0), ""))
    if release_of(version) < oldest:
        raise OliveExtError(
            f"The model has {need}, which need ONNX Runtime {oldest[0]}.{oldest[1]} or newer on {provider.title}, and "
            f"this is {version}. Run `pip install --upgrade {provider.packages[0]}`."
        )
