"""Loads a workflow's document, with the data configs that its passes calibrate on."""

import copy
from collections.abc import Mapping
from typing import Any

from olive_ext.common.console import remark
from olive_ext.common.files import stamps_named_in
from olive_ext.workflow.cache import digest_of
from olive_ext.workflow.config import Overrides, Workflow, load_workflow
from olive_ext.workflow.data import OPTION, calibrating_options, data_configs_of


def load_with_data(document: Mapping[str, Any], name: str, overrides: Overrides) -> Workflow:
    """Each data config is loaded once, and then kept in the cache as a text."""
    workflow = load_workflow(document, name, overrides)
    if not any(calibrating_options(document["passes"])):
        return workflow
    document, configs = copy.deepcopy(document), data_configs_of(document)
    wanted = [options for options in calibrating_options(document["passes"]) if options[OPTION] in configs]
    for options in wanted:
        config = configs[options[OPTION]]
        key = digest_of(config, list(stamps_named_in(config)), workflow.source.location)
        path = workflow.cache / "texts" / f"{key}.jsonl"
        if not path.is_file():
            remark(f"Loading the data config '{config['name']}' with Olive.")
            from olive_ext.olive_integration.data import export_samples

            export_samples(config, workflow.source, path)
        options[OPTION] = str(path)
    return load_workflow(document, name, overrides) if wanted else workflow
