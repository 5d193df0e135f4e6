"""Commands that build and examine models."""

from pathlib import Path
from typing import Annotated, Any

import typer

from olive_ext.cli.commands.shared import Json
from olive_ext.errors import OliveExtError

app = typer.Typer()
cache_app = typer.Typer(help="See and prune the cache.\n\nExample: olive-ext cache list", no_args_is_help=True)
app.add_typer(cache_app, name="cache")

Name = Annotated[str | None, typer.Argument(metavar="[WORKFLOW]", help="A workflow file, or a shipped one's name.")]
Config = Annotated[str | None, typer.Option("--config", help="The same, as `olive run` takes it.")]
Model = Annotated[str | None, typer.Option("--model", "-m", help="A Hub id, a folder or an .onnx file.")]
Output = Annotated[str | None, typer.Option("--output", "-o", help="The output folder.")]
Adapter = Annotated[str | None, typer.Option("--adapter", "-a", help="A LoRA adapter to merge in.")]
Task = Annotated[str | None, typer.Option("--task", "-t", help="The model's task, where its config's is not wanted.")]
MaxMemory = Annotated[str | None, typer.Option(help="A bound on resident memory, such as 400MiB.")]
Split = Annotated[str | None, typer.Option(help="Cut the result into stages of these budgets, such as 22GiB,22GiB.")]
CacheDir = Annotated[Path, typer.Option(help="The workflow's cache_dir.")]


def _workflow(name: str | None, config: str | None) -> str:
    if (name is None) == (config is None):
        raise OliveExtError("Name one workflow, as in `olive-ext run llama_v2_dml` or with --config.")
    return name or config or ""


def _overrides(given: dict[str, Any]) -> dict[str, Any]:
    return {name: given[name] for name in ("model", "output", "adapter", "task", "max_memory", "split")}


@app.command()
def run(
    workflow: Name = None,
    config: Config = None,
    model: Model = None,
    output: Output = None,
    adapter: Adapter = None,
    task: Task = None,
    max_memory: MaxMemory = None,
    split: Split = None,
    debug: Annotated[bool, typer.Option("--debug", help="Show the traceback of a failure.")] = False,
) -> None:
    """Run a workflow.

    Example: olive-ext run llama_v2_dml -m HuggingFaceTB/SmolLM2-135M-Instruct -o out
    """
    from olive_ext.cli.worker import supervise

    raise typer.Exit(supervise(_workflow(workflow, config), _overrides(locals()), debug=debug))


@app.command()
def preflight(
    workflow: Name = None,
    config: Config = None,
    model: Model = None,
    output: Output = None,
    adapter: Adapter = None,
    task: Task = None,
    max_memory: MaxMemory = None,
    split: Split = None,
    context: Annotated[int | None, typer.Option(min=1, help="Tokens that the model will hold when it runs.")] = None,
    batch: Annotated[int, typer.Option(min=1, help="Sequences that it will run at once.")] = 1,
    as_json: Json = False,
) -> None:
    """Show what a workflow needs, beside what this machine has.

    Example: olive-ext preflight llama_v2_dml -m HuggingFaceTB/SmolLM2-1.7B-Instruct --context 8192
    """
    from olive_ext.cli.preflight import show_preflight

    show_preflight(_workflow(workflow, config), _overrides(locals()), context, batch, as_json=as_json)


@app.command()
def doctor(as_json: Json = False) -> None:
    """List providers and GPUs, and find a broken installation.

    Example: olive-ext doctor
    """
    from olive_ext.cli.doctor import show_doctor

    show_doctor(as_json=as_json)


@app.command()
def inspect(
    path: Annotated[str, typer.Argument(help="A checkpoint or ONNX model: a folder, a file or a Hub id.")],
    as_json: Json = False,
) -> None:
    """Summarise a model of any size without reading its weights.

    Example: olive-ext inspect out
    """
    from olive_ext.cli.inspect import show_summary

    show_summary(path, as_json=as_json)


@app.command()
def evaluate(
    model: Annotated[str, typer.Argument(help="A built decoder: its folder or its .onnx file.")],
    reference: Annotated[str | None, typer.Option(help="The checkpoint to compare with: a Hub id or a folder.")] = None,
    text: Annotated[
        Path | None, typer.Option(help="A text or .jsonl file; with --speed, a prompt in each line.")
    ] = None,
    tokens: Annotated[int, typer.Option(min=1, max=1 << 20, help="The most tokens of the text to run.")] = 4096,
    speed: Annotated[bool, typer.Option("--speed", help="Time it beside PyTorch and Optimum instead.")] = False,
    cache_dir: CacheDir = Path(".olive-cache"),
    as_json: Json = False,
) -> None:
    """Measure quality, or speed, against the checkpoint.

    Example: olive-ext evaluate out --reference HuggingFaceTB/SmolLM2-135M-Instruct
    """
    if speed:
        from olive_ext.cli.speed import show_speed

        return show_speed(model, reference, text, as_json=as_json)
    from olive_ext.cli.evaluate import show_quality

    show_quality(model, reference, text, tokens, cache_dir, as_json=as_json)


@cache_app.command("list")
def list_cache(cache_dir: CacheDir = Path(".olive-cache"), as_json: Json = False) -> None:
    """List the intermediate models in the cache.

    Example: olive-ext cache list
    """
    from olive_ext.cli.cache import show_cache

    show_cache(cache_dir, as_json=as_json)


@cache_app.command()
def prune(
    cache_dir: CacheDir = Path(".olive-cache"),
    keep: Annotated[str | None, typer.Option(help="Keep the most recently used, up to this size.")] = None,
    older_than: Annotated[float | None, typer.Option(min=0, help="Remove those unused for this many days.")] = None,
) -> None:
    """Remove intermediate models that no run is using; by default, all. Output folders are never touched.

    Example: olive-ext cache prune --keep 20GiB
    """
    from olive_ext.cli.cache import prune_cache

    prune_cache(cache_dir, keep, older_than)
