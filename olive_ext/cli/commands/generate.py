"""Answers one prompt."""

from pathlib import Path
from typing import Annotated, Any

import typer

from olive_ext.cli.answer_options import JsonSchema, MinP, TemplateArgs, Thinking, answer_options_of, read_document
from olive_ext.cli.options import (
    BadWords,
    Built,
    DeviceId,
    Devices,
    Draft,
    Json,
    MaxTokens,
    NoSpeculation,
    ProviderName,
    Repetition,
    Seed,
    StopWords,
    System,
    Temperature,
    Threads,
    TopK,
    TopP,
    decoding_of,
    placing_of,
    sampling_of,
)
from olive_ext.cli.tables import print_json
from olive_ext.common.console import remark


def show_generation(
    location: str, prompt: Any, prefix_file: Path | None, placing: dict, sampling: dict, *, raw: bool, as_json: bool
) -> None:
    from olive_ext.cli.answers import announce, figures_of, print_stream, speak_unicode
    from olive_ext.cli.prompts import read_prefix
    from olive_ext.runtime.folder import read_folder
    from olive_ext.runtime.model import DEFAULT_MAX_TOKENS, Model, encode_prompt, require_room
    from olive_ext.runtime.options import make_options
    from olive_ext.runtime.tokenizer import Tokenizer

    speak_unicode()
    folder, options = read_folder(location), make_options(**sampling)
    tokenizer, prefix = Tokenizer(folder), read_prefix(prefix_file) if prefix_file else None
    length = len(encode_prompt(prompt, tokenizer, folder.spec.context, raw=raw, options=options)[0])
    length += 0 if prefix is None else prefix.size // folder.spec.hidden
    require_room(length, options.max_tokens, folder.spec.context)
    context = min(length + (options.max_tokens or DEFAULT_MAX_TOKENS), folder.spec.context)
    model = Model(folder, context=context, tokenizer=tokenizer, **placing)
    announce(model)
    generation = model.stream(prompt, raw=raw, prefix=prefix, **sampling)
    if not as_json:
        print_stream(generation.parts())
        return remark(figures_of(generation))
    names = [
        "text",
        "reasoning",
        "tokens",
        "finish_reason",
        "prompt_tokens",
        "first_token_seconds",
        "tokens_per_second",
        "drafted_tokens",
        "accepted_tokens",
    ]
    names += [name for name in ("log_probs", "prompt_log_probs") if getattr(options, name)]
    calls = [call._asdict() for call in generation.wait().tool_calls]
    found = {name: getattr(generation, name) for name in names}
    print_json({"format": 1, "device": model.place, **found, "tool_calls": calls})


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
    min_p: MinP = None,
    repetition_penalty: Repetition = None,
    seed: Seed = None,
    stop_words: StopWords = None,
    bad_words: BadWords = None,
    thinking: Thinking = None,
    template_args: TemplateArgs = None,
    json_schema: JsonSchema = None,
    tools: Annotated[str | None, typer.Option(metavar="JSON|FILE", help="Functions, as OpenAI lists them.")] = None,
    tool_choice: Annotated[str | None, typer.Option(help="auto, required, none or a tool's name.")] = None,
    log_probs: Annotated[bool, typer.Option("--log-probs", help="Score the answer's tokens; implies --json.")] = False,
    score_prompt: Annotated[bool, typer.Option("--score-prompt", help="Score the prompt's; implies --json.")] = False,
    draft: Draft = None,
    no_speculation: NoSpeculation = False,
    provider: ProviderName = None,
    device_id: DeviceId = None,
    devices: Devices = None,
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """Answer one prompt.

    Example: olive-ext generate out --prompt "What is machine learning?"
    """
    from olive_ext.cli.prompts import read_prompt

    asked = read_prompt(prompt, prompt_file, token_ids, system, raw=raw)
    options = sampling_of(locals()) | answer_options_of(locals())
    options |= {"tool_choice": tool_choice, "log_probs": log_probs, "prompt_log_probs": score_prompt}
    if tools is not None:
        listed = read_document(tools, "--tools", "tools")
        options["tools"] = listed.get("tools", [listed])
    as_json = as_json or log_probs or score_prompt
    show_generation(
        folder, asked, prefix, placing_of(locals()) | decoding_of(locals()), options, raw=raw, as_json=as_json
    )
