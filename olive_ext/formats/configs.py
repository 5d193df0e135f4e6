"""The settings that a spec takes from transformers' and GenAI's configs, and what must not travel in them."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from olive_ext.common.documents import dump_json, parse_json

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
SETTINGS = (CONFIG, GENERATION_CONFIG, "tokenizer_config.json", "preprocessor_config.json")
# Some versions of transformers saved the arguments that a model was loaded with.
_PRIVATE_KEY = re.compile(r"(use_auth_|auth_|hf_|access_)?token|api_key|password|_?name_or_path|cache_dir|\w+_file")
_PATH_KEY, _ABSOLUTE = re.compile(r".*(path|dir|folder)"), re.compile(r"[/\\~]|[A-Za-z]:[/\\]")
SECRET = re.compile(r"\bhf_[A-Za-z0-9]{30,}|://[^/\s:@\"]+:[^/\s@\"]+@")


def positive(config: Mapping[str, Any], *spellings: str) -> int | None:
    return next((config[key] for key in spellings if isinstance(config.get(key), int) and config[key] > 0), None)


def end_ids_in(configs: Iterable[Mapping[str, Any]]) -> tuple[int, ...]:
    values = (config.get("eos_token_id") for config in configs)
    flat = (one for value in values for one in (value if isinstance(value, list) else [value]))
    return tuple(dict.fromkeys(one for one in flat if isinstance(one, int)))


def rope_limit_of(config: Mapping[str, Any]) -> tuple[int | None, bool]:
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    rope = rope if isinstance(rope, dict) else {}
    longest = positive(config, "max_position_embeddings")
    if "long_factor" in rope:
        key = "original_max_position_embeddings"
        return positive(config, key) or positive(rope, key) or longest, True
    return (longest if "dynamic" in (rope.get("rope_type"), rope.get("type")) else None), False


def _is_private(key: str, value: Any) -> bool:
    if not isinstance(value, str) or key == "chat_template":
        return False
    return bool(
        _PRIVATE_KEY.fullmatch(key) or SECRET.search(value) or (_PATH_KEY.match(key) and _ABSOLUTE.match(value))
    )


def scrubbed(value: Any) -> Any:
    """Without the paths and the credentials of whoever saved it."""
    if isinstance(value, dict):
        return {key: scrubbed(inner) for key, inner in value.items() if not _is_private(key, inner)}
    return list(map(scrubbed, value)) if isinstance(value, list) else value


def scrubbed_file(content: bytes, name: str) -> bytes:
    """A config with nothing to remove keeps its bytes."""
    config = parse_json(content, name)
    return content if (clean := scrubbed(config)) == config else dump_json(clean)
