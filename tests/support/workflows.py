"""Running workflows, in this process and as commands."""

import hashlib
import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

from olive_ext.workflow.config import Overrides, load_workflow
from olive_ext.workflow.file import find_workflow, read_workflow
from olive_ext.workflow.run import run_streaming

CONVERT = {"type": "StreamingOnnxConversion"}
OPTIMIZE = {"type": "StreamingOrtTransformersOptimization"}
HALF = OPTIMIZE | {"float16": True, "keep_io_types": False}
MERGE = {"type": "StreamingOptimumMerging"}
QUANTIZE = {"type": "StreamingQuantization"}


def document(*passes, provider="CPU", **settings):
    accelerator = {
        "device": "cpu" if provider == "CPU" else "gpu",
        "execution_providers": [f"{provider}ExecutionProvider"],
    }
    return {
        "passes": {f"pass{index}": entry for index, entry in enumerate(passes)},
        "target": {"type": "LocalSystem", "accelerators": [accelerator]},
        **settings,
    }


def workflow_of(workflow, model=None, output="out", **overrides):
    content = read_workflow(find_workflow(workflow)) if isinstance(workflow, str) else workflow
    return load_workflow(content, "test", Overrides(model and str(model), str(output), **overrides))


def run(workflow, model=None, output="out", **overrides):
    """`workflow` is a document or the name of a shipped one."""
    loaded = workflow_of(workflow, model, output, **overrides)
    if loaded.needs_engine:
        from olive_ext.olive_integration.run import run_with_engine

        run_with_engine(loaded)
    else:
        run_streaming(loaded)
    return Path(output)


def build(model, *passes, provider="CPU", output="out", **overrides):
    return run(document(*passes, provider=provider), model, output, **overrides)


def saved(content, name="workflow.json"):
    Path(name).write_text(json.dumps(content))
    return name


def command_line(program, *arguments):
    script = Path(sysconfig.get_path("scripts"), program + (".exe" if os.name == "nt" else ""))
    if script.exists():
        return [str(script), *map(str, arguments)]
    # An installation without launchers gets the script that a launcher would hold.
    module = {"olive": "olive.cli.launcher", "olive-ext": "olive_ext.cli.main"}[program]
    script = Path(".scripts", program).absolute()
    script.parent.mkdir(exist_ok=True)
    script.write_text(f"import sys\nfrom {module} import main\nsys.exit(main())\n")
    return [sys.executable, str(script), *map(str, arguments)]


def command(program, *arguments, env=None, **options):
    environment = {**os.environ, "PYTHONIOENCODING": "utf-8", **(env or {})}
    return subprocess.run(
        command_line(program, *arguments),
        capture_output=True,
        encoding="utf-8",
        stdin=subprocess.DEVNULL,
        env={key: value for key, value in environment.items() if value is not None},
        timeout=300,
        **options,
    )


def digest(data):
    return hashlib.sha256(data).hexdigest()[:16]


def contents(folder):
    """A digest of each file, and False for each folder."""
    return {p.relative_to(folder).as_posix(): p.is_file() and digest(p.read_bytes()) for p in Path(folder).rglob("*")}


def last_footprint():
    return json.loads(max(Path("footprints").glob("*.json"), key=lambda p: p.stat().st_mtime_ns).read_bytes())


def python(script, cwd=None, env=None):
    result = subprocess.run(
        [sys.executable, "-c", script],
        capture_output=True,
        text=True,
        cwd=cwd,
        env=env and {k: v for k, v in (os.environ | env).items() if v is not None},
        stdin=subprocess.DEVNULL,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout
