"""Migrates a whole workflow, and checks the result as a run would."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from olive_ext.checkpoints.checkpoint import Checkpoint
from olive_ext.common.documents import dump_json
from olive_ext.common.files import write_atomically
from olive_ext.errors import OliveExtError
from olive_ext.migration.chain import BUILDER, Chain
from olive_ext.migration.stock_pass import StockPass
from olive_ext.transforms.model_builder import require_builder
from olive_ext.transforms.source import HF, Source
from olive_ext.weights.compare import Comparer
from olive_ext.workflow.config import Overrides, Workflow, flattened, load_workflow
from olive_ext.workflow.data import data_configs_of, with_data_configs_named
from olive_ext.workflow.file import uses_streaming

_DECODER_TASKS = ("text-generation", "feature-extraction")


@dataclass
class Migration:
    document: dict[str, Any]
    passes: list[StockPass] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def save(self, path: Path) -> None:
        is_yaml = path.suffix.lower() in (".yaml", ".yml")
        content = yaml.safe_dump(self.document, sort_keys=False).encode() if is_yaml else dump_json(self.document)
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content)


def _migrate_passes(migration: Migration, source: Source) -> None:
    """Of a search's alternatives, each is migrated in its place."""
    document = migration.document
    if not isinstance(given := document.get("passes"), dict) or not given or [] in given.values():
        raise OliveExtError("The workflow's 'passes' must be an object that names at least one pass.")
    choices = [[StockPass.of(name, one) for one in (e if isinstance(e, list) else [e])] for name, e in given.items()]
    from_checkpoint = source.type == HF and not source.settings.get("io_config")
    chain, alternatives = Chain(data_configs_of(document), from_checkpoint=from_checkpoint), {}
    for index, (first, *others) in enumerate(choices):
        later, forks = [one[0] for one in choices[index + 1 :]], [copy.deepcopy(chain) for _ in others]
        for fork, stock in zip((chain, *forks), (first, *others), strict=True):
            fork.add(stock, later)
            if others and stock.name not in fork.entries:
                raise stock.refusal("its alternatives have no pass of their own to go to. Migrate one at a time.")
        alternatives[first.name] = [fork.entries[first.name] for fork in forks]
    entries = chain.finish()
    document["passes"] = {
        name: [entry, *alternatives[name]] if alternatives.get(name) else entry for name, entry in entries.items()
    }
    migration.passes = [stock for one in choices for stock in one]


def _check_model(migration: Migration, workflow: Workflow) -> None:
    source = workflow.source
    if workflow.steps[0].type != BUILDER:
        return
    if not str(task := source.settings.get("task", _DECODER_TASKS[0])).startswith(_DECODER_TASKS):
        raise OliveExtError(f"{BUILDER} builds decoders of text, and this model's task is {task}.")
    try:
        model = source.open(Comparer(thorough=False)).model
    except OliveExtError as error:
        migration.notes.append(f"The model's family is unchecked; `olive-ext preflight` will tell. {error}")
        return
    assert isinstance(model, Checkpoint)
    require_builder(model)


def migrate(document: Mapping[str, Any], model: str | None = None) -> Migration:
    """`model` takes the place of the workflow's own."""
    migration = Migration(copy.deepcopy(dict(document)))
    new = migration.document
    given = flattened(new.get("input_model") or {"type": "HfModel"}, "'input_model'")
    if model:
        new["input_model"] = given = given | {"model_path": model}
    _migrate_passes(migration, Source.of(given))
    if not uses_streaming(new):
        Source.of(given).check()  # since a pass that exports stays as it is for an input that we cannot open
        raise OliveExtError("No pass of this workflow has a streaming counterpart, so there is nothing to migrate.")
    migration.document = new = with_data_configs_named(new)
    workflow = load_workflow(new, "migrated", Overrides())
    if workflow.steps[0].transform:
        workflow.source.check()
    _check_model(migration, workflow)
    others = ", ".join(key for key in document if key != "passes")
    migration.notes.insert(
        0, f"Kept as they were: {others}." + (" The model's path is the one you gave." * bool(model))
    )
    return migration
