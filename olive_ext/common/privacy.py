"""Telemetry is off unless the user turns it on."""

import os
from types import ModuleType


def telemetry_wanted() -> bool:
    return os.environ.get("OLIVE_EXT_TELEMETRY") == "1"


def silence_libraries() -> None:
    """Set the switches that ONNX Runtime, GenAI and the Hub client read when they are imported."""
    if not telemetry_wanted():
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")


def import_onnxruntime() -> ModuleType | None:
    """ONNX Runtime with its telemetry off, or None if no build of it is installed."""
    silence_libraries()
    try:
        import onnxruntime
    except ModuleNotFoundError:
        return None
    if not hasattr(onnxruntime, "InferenceSession"):  # the empty folder that uninstalling one of two builds leaves
        return None
    if not telemetry_wanted():
        onnxruntime.disable_telemetry_events()
    return onnxruntime
