"""Footprints with chosen figures, for models that are a few bytes of real files."""

from pathlib import Path

from olive_ext.formats.footprint import EXTRA, FORMAT, save_footprint
from olive_ext.formats.manifest import Manifest
from olive_ext.formats.output_folder import OutputFolder


def stand_in(name):
    folder = OutputFolder(Path("models", name).absolute())
    with folder.held(), folder.staging() as staging:
        (staging / "model.onnx").write_text(name)
        folder.commit({}, {"provider": "CPUExecutionProvider"})
    return folder.path


def node(label, size, kl=None, speed=None, memory=None, path=None, **more):
    figures = {"size_bytes": size, "kl": kl, "tokens_per_second": speed, "memory_bytes": memory}
    path = path or stand_in(label)
    ours = {"format": FORMAT, "label": label, "path": str(path), "content": Manifest.of(path).content, **more}
    ours["figures"] = {name: value for name, value in figures.items() if value is not None}
    return {
        "parent_model_id": "root",
        "model_id": label,
        "from_pass": "pass",
        "start_time": 1,
        "end_time": 3,
        EXTRA: ours,
    }


def record(*nodes, source="a/model", revision="r1", machine="m1", provider="CPUExecutionProvider", time=1e9):
    facts = {
        "revision": revision,
        "provider": provider,
        "machine": {"id": machine, "description": "a PC"},
        "time": time,
    }
    config = {"type": "hfmodel", "config": {"model_path": source}}
    root = {
        "parent_model_id": None,
        "model_id": "root",
        "model_config_data": config,
        EXTRA: {"format": FORMAT, **facts},
    }
    return save_footprint(Path("footprints"), "test", [root, *nodes])
