"""Commands that put a built model to work."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from olive_ext.cli.commands.shared import Built, Devices, Json, Provider

app = typer.Typer()

DeviceId = Annotated[int | None, typer.Option(min=0, help="The GPU's number. By default, the one with most memory.")]
Threads = Annotated[int | None, typer.Option(min=1, help="CPU threads. By default, one for each core.")]
Context = Annotated[int | None, typer.Option(min=2, help="The most tokens of prompt and answer together.")]
System = Annotated[str | None, typer.Option(help="A system message.")]
MaxTokens = Annotated[int | None, typer.Option(min=1, help="The most new tokens; 1024 unless the context is shorter.")]
Temperature = Annotated[
    float | None, typer.Option(help="0 is greedy, which is the default without --top-k or --top-p.")
]
TopK = Annotated[int | None, typer.Option(help="Sample among this many likeliest tokens.")]
TopP = Annotated[float | None, typer.Option(help="Sample among the likeliest tokens that add up to this.")]
Repetition = Annotated[float | None, typer.Option(help="Above 1, makes tokens that have occurred less likely.")]
Seed = Annotated[int | None, typer.Option(help="Makes sampling repeatable.")]
StopWords = Annotated[list[str] | None, typer.Option("--stop", help="End before this text. May be repeated.")]
BadWords = Annotated[list[str] | None, typer.Option("--bad-word", help="Never write this text. May be repeated.")]


def _placing(given: dict[str, Any]) -> dict[str, Any]:
    return {name: given[name] for name in ("provider", "device_id", "devices", "threads")}


def _sampling(given: dict[str, Any]) -> dict[str, Any]:
    names = "max_tokens", "temperature", "top_k", "top_p", "repetition_penalty", "seed", "stop_words", "bad_words"
    return {name: given[name] for name in names}


@app.command()
def generate(
    folder: Built,
    prompt: Annotated[str | None, typer.Option("--prompt", "-p", help="The prompt.")] = None,
    prompt_file: Annotated[str | None, typer.Option(help="A text file with the prompt; - is standard input.")] = None,
    token_ids: Annotated[str | None, typer.Option(help="The prompt as ids, such as 1,450,7483.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, without the chat template.")] = False,
    system: System = None,
    prefix: Annotated[
        Path | None, typer.Option(help="Embeddings to put first, in a .npy or .safetensors file.")
    ] = None,
    max_tokens: MaxTokens = None,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    repetition_penalty: Repetition = None,
    seed: Seed = None,
    stop_words: StopWords = None,
    bad_words: BadWords = None,
    provider: Provider = None,
    device_id: DeviceId = None,
    devices: Devices = None,
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """Answer one prompt.

    Example: olive-ext generate out --prompt "What is machine learning?"
    """
    from olive_ext.cli.generate import show_generation
    from olive_ext.cli.prompts import read_prompt

    asked = read_prompt(prompt, prompt_file, token_ids, system, raw=raw)
    show_generation(folder, asked, prefix, _placing(locals()), _sampling(locals()), raw=raw, as_json=as_json)


@app.command()
def chat(
    folder: Built,
    system: System = None,
    context: Context = None,
    max_tokens: MaxTokens = None,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    repetition_penalty: Repetition = None,
    seed: Seed = None,
    stop_words: StopWords = None,
    bad_words: BadWords = None,
    provider: Provider = None,
    device_id: DeviceId = None,
    devices: Devices = None,
    threads: Threads = None,
) -> None:
    """Hold a conversation in the terminal.

    Example: olive-ext chat out --temperature 0.7
    """
    from olive_ext.cli.generate import hold_chat

    hold_chat(folder, system, _placing(locals()) | {"context": context}, _sampling(locals()))


@app.command()
def serve(
    folder: Built,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    host: Annotated[str, typer.Option(help="The address to bind. Any but loopback needs an API key.")] = "127.0.0.1",
    api_key: Annotated[str | None, typer.Option(envvar="OLIVE_EXT_API_KEY", help="Callers must send it.")] = None,
    allow_host: Annotated[list[str] | None, typer.Option(help="A host name to answer to. May be repeated.")] = None,
    name: Annotated[str | None, typer.Option(help="The model's name for OpenAI clients; else the folder's.")] = None,
    context: Context = None,
    max_batch: Annotated[int | None, typer.Option(min=1, max=1024, help="Requests at once; 32 if unset.")] = None,
    max_queue: Annotated[int | None, typer.Option(min=0, help="Requests that may wait; 128 if unset.")] = None,
    provider: Provider = None,
    device_id: DeviceId = None,
    devices: Devices = None,
    threads: Threads = None,
) -> None:
    """Serve Triton's and OpenAI's routes, metrics and a chat page.

    Example: olive-ext serve out --port 8000
    """
    from olive_ext.cli.serve import run_server
    from olive_ext.serve.guard import Access

    access = Access(host, api_key, allow_host or ())
    run_server(folder, name, access, port, max_queue, _placing(locals()) | {"context": context, "max_batch": max_batch})


class Target(StrEnum):
    triton = "triton"
    azureml = "azureml"


@app.command()
def package(
    folder: Built,
    target: Annotated[Target, typer.Option("--for", help="Where it is to be deployed.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write.")],
    name: Annotated[str | None, typer.Option(help="The Azure ML endpoint's name, unique in its region.")] = None,
    provider: Annotated[str | None, typer.Option(help="cpu or cuda. By default, what the model was built for.")] = None,
    devices: Devices = None,
) -> None:
    """Write a folder that deploys the model to Triton or to Azure ML.

    Example: olive-ext package out --for triton -o repository
    """
    from olive_ext.cli.package import show_package

    show_package(folder, target.value, output, name, provider, devices)
