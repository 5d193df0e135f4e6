"""A checkpoint's tokenizer, chat template and configs, in the form that GenAI and transformers both load."""

import codecs
import ctypes
import re
import shutil
import sys
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from olive_ext.checkpoints import meta
from olive_ext.checkpoints.checkpoint import Checkpoint
from olive_ext.checkpoints.config import Config
from olive_ext.checkpoints.families import FAMILIES
from olive_ext.checkpoints.proof import proved_ends
from olive_ext.checkpoints.repository import LocalRepository, Repository, check_header_size
from olive_ext.common.documents import decode_text, dump_json, explain_impostor, parse_json
from olive_ext.errors import OliveExtError
from olive_ext.formats.companions import Companion
from olive_ext.formats.configs import CONFIG, GENERATION_CONFIG, end_ids_in, positive
from olive_ext.formats.spec import GENAI_CONFIG
from olive_ext.formats.template import named_tokens
from olive_ext.weights.blob import Blob, LocalFile

TOKENIZER, _SETTINGS, _TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"
_NAMES = "special_tokens_map.json"
_SLOW_FORMS = ("tokenizer.model", "spiece.model", "vocab.json", "merges.txt", "vocab.txt")
_GENERIC_CLASS = "PreTrainedTokenizerFast"

_LLAMA3_SPECIALS = {
    0: "<|begin_of_text|>",
    1: "<|end_of_text|>",
    4: "<|finetune_right_pad_id|>",
    6: "<|start_header_id|>",
    7: "<|end_header_id|>",
    8: "<|eom_id|>",
    9: "<|eot_id|>",
    10: "<|python_tag|>",
}


def _from_ranks(ranks: Blob) -> str:
    """Llama 3's tokenizer.model lists byte strings by rank, and says nothing of its special tokens."""
    from tokenizers import processors
    from transformers.convert_slow_tokenizer import TikTokenConverter

    tokenizer = TikTokenConverter(vocab_file=str(ranks.fetch()), additional_special_tokens=[]).converted()
    reserved = (f"<|reserved_special_token_{index}|>" for index in range(256))
    tokenizer.add_special_tokens([_LLAMA3_SPECIALS.get(index) or next(reserved) for index in range(256)])
    start = _LLAMA3_SPECIALS[0]
    with_start = processors.TemplateProcessing(f"{start} $A", special_tokens=[(start, tokenizer.token_to_id(start))])
    tokenizer.post_processor = processors.Sequence([tokenizer.post_processor, with_start])
    return tokenizer.to_str()


def _from_slow(files: dict[str, Blob], configs: dict[str, Any]) -> str:
    from transformers import AutoTokenizer

    with tempfile.TemporaryDirectory() as folder:
        for name, blob in files.items():
            shutil.copyfile(blob.fetch(), Path(folder, name))
        for name, config in configs.items():
            Path(folder, name).write_bytes(dump_json(config))
        try:
            return AutoTokenizer.from_pretrained(folder, trust_remote_code=False).backend_tokenizer.to_str()
        except Exception as error:  # each tokenizer class has its own ways to fail
            raise OliveExtError(
                f"No tokenizer could be made from {', '.join(blob.name for blob in files.values())}: {error}"
            ) from error


def _converted(source: Repository, config: dict[str, Any], small: dict[str, dict[str, Any]]) -> str | None:
    """A tokenizer.json made from the older files, if there are any. It adds what they leave unsaid to `small`."""
    slow = {name: source.file(name) for name in _SLOW_FORMS if name in source.names}
    if not slow and isinstance(source, LocalRepository) and meta.is_meta(source):
        above = source.path.absolute().parent / "tokenizer.model"  # where Meta's download puts it
        slow = {above.name: source.used.setdefault(above.name, LocalFile(above))} if above.is_file() else {}
    if not slow:
        return None
    for blob in slow.values():
        explain_impostor(blob.read(256), blob.name)
    model = slow.get("tokenizer.model")
    if model and model.read(5) == b"IQ== ":
        small[_SETTINGS] = {"bos_token": _LLAMA3_SPECIALS[0], "eos_token": _LLAMA3_SPECIALS[1], **small[_SETTINGS]}
        return _from_ranks(model)
    if model and config["model_type"] in ("llama", "mistral", "ministral"):
        usual = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "add_bos_token": True}
        small[_SETTINGS] = {"tokenizer_class": "LlamaTokenizer", **usual, **small[_SETTINGS]}
    return _from_slow(slow, {CONFIG: config, **small})


def _read(source: Repository, name: str) -> bytes:
    blob = source.file(name)
    check_header_size(blob.size, blob.name)
    explain_impostor(content := blob.fetch().read_bytes(), blob.name)
    return content


def _clean(template: Any) -> Any:
    """GenAI would put a byte-order mark or a carriage return into the prompt."""
    if isinstance(template, list):
        return list(map(_clean, template))
    if isinstance(template, dict):
        return {key: _clean(value) for key, value in template.items()}
    return re.sub(r"\r\n?", "\n", template.removeprefix("\ufeff")) if isinstance(template, str) else template


def _small_files(source: Repository) -> dict[str, dict[str, Any]]:
    small = {name: source.json(name) for name in (_SETTINGS, _NAMES, "added_tokens.json") if name in source.names}
    settings = small.setdefault(_SETTINGS, {})
    settings.pop("auto_map", None)
    if "chat_template.json" in source.names and _TEMPLATE not in source.names:
        settings.setdefault("chat_template", source.json("chat_template.json").get("chat_template"))
    if "chat_template" in settings:
        settings["chat_template"] = _clean(settings["chat_template"])
    return small


def _release_memory() -> None:
    """glibc keeps what a tokenizer has freed, which would add 50 MiB or more to the writer's peak."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def tokenizer_of(source: Repository, config: dict[str, Any]) -> tuple[dict[str, Companion], list[int]]:
    """Its files, once they are proved to work, and the end tokens that they declare. Both are empty without one."""
    small, name = _small_files(source), f"The tokenizer of {source.name}"
    if TOKENIZER in source.names:
        content, name = _read(source, TOKENIZER), source.file(TOKENIZER).name
        if not content.rstrip(b"\0 \t\r\n").endswith(b"}"):
            raise OliveExtError(f"{name} is cut short. Copy or download it again.")
        is_marked = content.startswith(codecs.BOM_UTF8)
        content = content.removeprefix(codecs.BOM_UTF8)
        files = {TOKENIZER: Companion.of_bytes(content) if is_marked else Companion.copy_of(source.file(TOKENIZER))}
    elif converted := _converted(source, config, small):
        files = {TOKENIZER: Companion.of_bytes(content := converted.encode())}
    else:
        return {}, []
    template, settings = None, small[_SETTINGS]
    if _TEMPLATE in source.names:
        template = decode_text(_read(source, _TEMPLATE), source.file(_TEMPLATE).name)
        files[_TEMPLATE] = Companion.of_bytes(template.encode())
    names = small.get(_NAMES, {})
    declared = [named_tokens(one).get(key) for one in (settings, names) for key in ("eos_token", "eot_token")]
    ends = proved_ends(
        content, name, names | settings, template, filter(None, declared), positive(config, "vocab_size")
    )
    _release_memory()
    # GenAI 0.13.1 needs a class, and does not know transformers 5's name for the generic one.
    if settings.get("tokenizer_class") in (None, "TokenizersBackend"):
        settings["tokenizer_class"] = _GENERIC_CLASS
    return files | {file: Companion.of_config(values) for file, values in small.items()}, ends


def _settings_in(files: Mapping[str, Companion], name: str) -> dict[str, Any]:
    return parse_json(files[name].content or b"{}", name) if name in files else {}


def add_ends(files: dict[str, Companion], ends: Iterable[int]) -> None:
    """Lists every end token where transformers and GenAI look for them."""
    config, generation, genai = (_settings_in(files, name) for name in (CONFIG, GENERATION_CONFIG, GENAI_CONFIG))
    section = genai["model"] if isinstance(genai.get("model"), dict) else {}
    every = list(dict.fromkeys((*end_ids_in([generation, config, section]), *ends)))
    if set(every) - set(end_ids_in([generation or config])):
        generation = generation or {key: config[key] for key in ("bos_token_id", "pad_token_id") if key in config}
        files[GENERATION_CONFIG] = Companion.of_config(generation | {"eos_token_id": every})
    if section and set(every) - set(end_ids_in([section])):
        files[GENAI_CONFIG] = Companion.of_config(genai | {"model": section | {"eos_token_id": every}})


def companions_of(checkpoint: Checkpoint, *, with_tokenizer: bool) -> dict[str, Companion]:
    """An adapter's tokenizer, which may have added tokens, comes before the base model's."""
    repository, adapter = checkpoint.repository, checkpoint.adapter
    files, ends = tokenizer_of(adapter, checkpoint.config) if adapter and with_tokenizer else ({}, [])
    if with_tokenizer and not files:
        files, ends = tokenizer_of(repository, checkpoint.config)
    files[CONFIG] = Companion.of_config(checkpoint.config)
    for name in (GENERATION_CONFIG, "preprocessor_config.json"):
        if name in repository.names:
            files[name] = Companion.of_config(repository.json(name))
    if adapter and GENERATION_CONFIG in adapter.names:
        ends += end_ids_in([adapter.json(GENERATION_CONFIG)])
    if checkpoint.generates or GENERATION_CONFIG in files:
        add_ends(files, ends)
    return files


def special_tokens(checkpoint: Checkpoint, companions: Mapping[str, Companion], vocab: int) -> dict[str, Any]:
    """The start, end and padding ids, for GenAI."""
    defaults, source = FAMILIES[checkpoint.config["model_type"]].defaults, checkpoint.repository.name
    configs = [
        Config(_settings_in(companions, GENERATION_CONFIG), {}, f"{GENERATION_CONFIG} of {source}"),
        Config(checkpoint.config, defaults, f"The config of {source}"),
    ]

    def ids(key: str) -> list[int]:
        values = [config.get(key, int | list[int], []) for config in configs]
        flat = [one for value in values for one in (value if isinstance(value, list) else [value])]
        return list(dict.fromkeys(one for one in flat if 0 <= one < vocab))

    ends = ids("eos_token_id") or [vocab - 1]
    return {
        "bos_token_id": (ids("bos_token_id") or ends)[0],
        "eos_token_id": ends if len(ends) > 1 else ends[0],
        "pad_token_id": (ids("pad_token_id") or ends)[0],
    }
