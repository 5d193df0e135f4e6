"""A checkpoint's tokenizer, chat template and configs, in the form that GenAI and transformers both load."""

import shutil
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from olive_ext.checkpoints import meta
from olive_ext.checkpoints.checkpoint import Checkpoint
from olive_ext.checkpoints.families import FAMILIES
from olive_ext.checkpoints.repository import LocalRepository, Repository
from olive_ext.common.documents import dump_json, explain_impostor
from olive_ext.common.units import MIB
from olive_ext.errors import OliveExtError
from olive_ext.formats.companions import Companion
from olive_ext.weights.blob import Blob, LocalFile

_COPIED = ("special_tokens_map.json", "added_tokens.json", "chat_template.jinja")
_SLOW_FORMS = ("tokenizer.model", "spiece.model", "vocab.json", "merges.txt", "vocab.txt")
_CONVERSION_MEMORY = 420 * MIB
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


def _from_ranks(ranks: Blob, target: Path) -> None:
    """Llama 3's tokenizer.model lists byte strings by rank, and says nothing of its special tokens."""
    from tokenizers import processors
    from transformers.convert_slow_tokenizer import TikTokenConverter

    tokenizer = TikTokenConverter(vocab_file=str(ranks.fetch()), additional_special_tokens=[]).converted()
    reserved = (f"<|reserved_special_token_{index}|>" for index in range(256))
    tokenizer.add_special_tokens([_LLAMA3_SPECIALS.get(index) or next(reserved) for index in range(256)])
    start = _LLAMA3_SPECIALS[0]
    with_start = processors.TemplateProcessing(f"{start} $A", special_tokens=[(start, tokenizer.token_to_id(start))])
    tokenizer.post_processor = processors.Sequence([tokenizer.post_processor, with_start])
    tokenizer.save(str(target))


def _from_slow(files: dict[str, Blob], configs: dict[str, Any], target: Path) -> None:
    from transformers import AutoTokenizer

    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        for name, blob in files.items():
            shutil.copyfile(blob.fetch(), Path(folder, name))
        for name, config in configs.items():
            Path(folder, name).write_bytes(dump_json(config))
        try:
            AutoTokenizer.from_pretrained(folder, trust_remote_code=False).backend_tokenizer.save(str(target))
        except Exception as error:  # each tokenizer class has its own ways to fail
            raise OliveExtError(
                f"No tokenizer could be made from {', '.join(blob.name for blob in files.values())}: {error}"
            ) from error


def _tokenizer(source: Repository, config: dict[str, Any]) -> dict[str, Companion]:
    settings = source.json("tokenizer_config.json") if "tokenizer_config.json" in source.names else {}
    settings.pop("auto_map", None)
    small = {name: source.file(name) for name in _COPIED if name in source.names}
    files = {name: Companion.copy_of(blob) for name, blob in small.items()}
    if "chat_template.json" in source.names and "chat_template.jinja" not in files:
        settings.setdefault("chat_template", source.json("chat_template.json").get("chat_template"))

    if "tokenizer.json" in source.names:
        _check_whole(source.file("tokenizer.json"))
        files["tokenizer.json"] = Companion.copy_of(source.file("tokenizer.json"))
    else:
        slow = {name: source.file(name) for name in _SLOW_FORMS if name in source.names}
        if not slow and isinstance(source, LocalRepository) and meta.is_meta(source):
            above = source.path.absolute().parent / "tokenizer.model"  # where Meta's download puts it
            slow = {above.name: source.used.setdefault(above.name, LocalFile(above))} if above.is_file() else {}
        if not slow:
            return {}
        for blob in slow.values():
            explain_impostor(blob.read(256), blob.name)
        model, size = slow.get("tokenizer.model"), 7 * sum(blob.size for blob in slow.values())
        if model and model.read(5) == b"IQ== ":
            settings = {"bos_token": _LLAMA3_SPECIALS[0], "eos_token": _LLAMA3_SPECIALS[1], **settings}
            files["tokenizer.json"] = Companion(size, lambda path: _from_ranks(model, path), _CONVERSION_MEMORY)
        else:
            if model and config["model_type"] in ("llama", "mistral"):
                usual = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "add_bos_token": True}
                settings = {"tokenizer_class": "LlamaTokenizer", **usual, **settings}
            configs = {"config.json": config, "tokenizer_config.json": dict(settings)}
            convert = partial(_from_slow, slow | small, configs)
            files["tokenizer.json"] = Companion(size, convert, _CONVERSION_MEMORY)
    # GenAI 0.13.1 needs a class, and does not know transformers 5's name for the generic one.
    if settings.get("tokenizer_class") in (None, "TokenizersBackend"):
        settings["tokenizer_class"] = _GENERIC_CLASS
    return files | {"tokenizer_config.json": Companion.of_config(settings)}


def _check_whole(blob: Blob) -> None:
    """Parsing a large tokenizer.json would take more memory than the build, so only its two ends are looked at."""
    with blob.fetch().open("rb") as file:
        explain_impostor(file.read(256), blob.name)
        file.seek(max(blob.size - 256, 0))
        if not file.read().rstrip().endswith(b"}"):
            raise OliveExtError(f"{blob.name} is cut short. Copy or download it again.")


def companions_of(checkpoint: Checkpoint) -> dict[str, Companion]:
    """An adapter's tokenizer, which may have added tokens, comes before the base model's."""
    repository = checkpoint.repository
    files = _tokenizer(checkpoint.adapter, checkpoint.config) if checkpoint.adapter else {}
    files = files or _tokenizer(repository, checkpoint.config)
    files["config.json"] = Companion.of_config(checkpoint.config)
    for name in ("generation_config.json", "preprocessor_config.json"):
        if name in repository.names:
            files[name] = Companion.of_config(repository.json(name))
    return files


def special_tokens(checkpoint: Checkpoint) -> dict[str, Any]:
    """The start, end and padding ids. Generation stops at every end token that either config names."""
    repository = checkpoint.repository
    generation = repository.json("generation_config.json") if "generation_config.json" in repository.names else {}
    config = {**FAMILIES[checkpoint.config["model_type"]].defaults, **checkpoint.config}

    def ids(key: str) -> list[int]:
        values = [source.get(key) for source in (generation, config)]
        flat = [one for value in values for one in (value if isinstance(value, list) else [value])]
        return list(dict.fromkeys(one for one in flat if isinstance(one, int) and 0 <= one < config["vocab_size"]))

    ends = ids("eos_token_id") or [config["vocab_size"] - 1]
    return {
        "bos_token_id": (ids("bos_token_id") or ends)[0],
        "eos_token_id": ends if len(ends) > 1 else ends[0],
        "pad_token_id": (ids("pad_token_id") or ends)[0],
    }
