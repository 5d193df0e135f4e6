"""Parameters that several commands have."""

from pathlib import Path
from typing import Annotated, Any

import typer

from olive_ext.errors import OliveExtError

Json = Annotated[bool, typer.Option("--json", help="Print JSON, with sizes in bytes.")]
Built = Annotated[str, typer.Argument(metavar="DIR", help="A built model's folder.")]
ProviderName = Annotated[str | None, typer.Option(help="cpu, cuda, dml or webgpu. By default, the best that works.")]
Devices = Annotated[str | None, typer.Option(help="A device for each stage of a split model, such as cuda:0,cpu.")]
WorkflowName = Annotated[
    str | None, typer.Argument(metavar="[WORKFLOW]", help="A workflow file, or a shipped one's name.")
]
ConfigPath = Annotated[str | None, typer.Option("--config", help="The same, as `olive run` takes it.")]
ModelPath = Annotated[str | None, typer.Option("--model", "-m", help="A Hub id, a folder or an .onnx file.")]
Output = Annotated[str | None, typer.Option("--output", "-o", help="The output folder.")]
Adapter = Annotated[str | None, typer.Option("--adapter", "-a", help="A LoRA adapter to merge in.")]
Task = Annotated[str | None, typer.Option("--task", "-t", help="The model's task, where its config's is not wanted.")]
MaxMemory = Annotated[str | None, typer.Option(help="A bound on resident memory, such as 400MiB.")]
Split = Annotated[str | None, typer.Option(help="Cut the result into stages of these budgets, such as 22GiB,22GiB.")]
CacheDir = Annotated[Path, typer.Option(help="The workflow's cache_dir.")]


def workflow_of(name: str | None, config: str | None) -> str:
    if (name is None) == (config is None):
        raise OliveExtError("Name one workflow, as in `olive-ext run llama_v2_dml` or with --config.")
    return name or config or ""


def overrides_of(given: dict[str, Any]) -> dict[str, Any]:
    return {name: given[name] for name in ("model", "output", "adapter", "task", "max_memory", "split")}


DeviceId = Annotated[int | None, typer.Option(min=0, help="The GPU's number. By default, the one with most memory.")]
Threads = Annotated[int | None, typer.Option(min=1, help="CPU threads. By default, one for each core.")]
Context = Annotated[int | None, typer.Option(min=2, help="The most tokens of prompt and answer together.")]
System = Annotated[str | None, typer.Option(help="A system message.")]
MaxTokens = Annotated[int | None, typer.Option(min=1, help="The most new tokens; 1024 unless the context is shorter.")]


Temperature = Annotated[
    float | None,
    typer.Option(help="0 is greedy. By default the model's own, or else greedy without --top-k, --top-p or --min-p."),
]


TopK = Annotated[int | None, typer.Option(help="Sample among this many likeliest tokens.")]
TopP = Annotated[float | None, typer.Option(help="Sample among the likeliest tokens that add up to this.")]
Repetition = Annotated[float | None, typer.Option(help="Above 1, makes tokens that have occurred less likely.")]
Seed = Annotated[int | None, typer.Option(help="Makes sampling repeatable.")]
StopWords = Annotated[list[str] | None, typer.Option("--stop", help="End before this text. May be repeated.")]
BadWords = Annotated[list[str] | None, typer.Option("--bad-word", help="Never write this text. May be repeated.")]
Draft = Annotated[str | None, typer.Option(metavar="DIR", help="A small model of the same family, to guess ahead.")]
NoSpeculation = Annotated[bool, typer.Option("--no-speculation", help="Decode one token in each step.")]


def decoding_of(given: dict[str, Any]) -> dict[str, Any]:
    return {"speculation": not given["no_speculation"], "draft": given["draft"], "quick_start": True}


def placing_of(given: dict[str, Any]) -> dict[str, Any]:
    return {name: given[name] for name in ("provider", "device_id", "devices", "threads")}


def sampling_of(given: dict[str, Any]) -> dict[str, Any]:
    names = "max_tokens", "temperature", "top_k", "top_p", "repetition_penalty", "seed", "stop_words", "bad_words"
    return {name: given[name] for name in names}
