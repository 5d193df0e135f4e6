"""Olive's data configs, where a pass names one as its calibration data."""

from collections.abc import Iterator, Mapping
from typing import Any

from olive_ext.errors import OliveExtError

OPTION = "calibration_data"


def data_configs_of(document: Mapping[str, Any]) -> dict[str, Any]:
    configs = document.get("data_configs") or []
    if not isinstance(configs, list) or not all(isinstance(config, dict) for config in configs):
        raise OliveExtError("The workflow's 'data_configs' must be a list of objects.")
    return {str(config.get("name")): config for config in configs}


def calibrating_options(options: Any) -> Iterator[dict[str, Any]]:
    """Every object below `options` that sets the calibration data."""
    if isinstance(options, dict) and OPTION in options:
        yield options
    elif isinstance(options, dict | list):
        for inner in options.values() if isinstance(options, dict) else options:
            yield from calibrating_options(inner)


def with_data_configs_named(document: dict[str, Any]) -> dict[str, Any]:
    """A data config that stands inside a pass moves to `data_configs`."""
    for options in calibrating_options(document.get("passes")):
        if isinstance(config := options[OPTION], dict):
            options[OPTION] = name = str(config.get("name", OPTION))
            document["data_configs"] = list((data_configs_of(document) | {name: config | {"name": name}}).values())
    return document
