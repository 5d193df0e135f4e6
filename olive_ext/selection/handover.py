"""Writes a pick into a folder that stands alone."""

from pathlib import Path

from olive_ext.errors import OliveExtError
from olive_ext.formats.manifest import Manifest
from olive_ext.formats.output_folder import OutputFolder
from olive_ext.providers.table import CPU, PROVIDERS
from olive_ext.selection.candidates import Candidate
from olive_ext.selection.reading import model_of
from olive_ext.transforms.source import Source
from olive_ext.workflow.build import Builder
from olive_ext.workflow.delivery import copy_built, deliver


def hand_over(pick: Candidate, path: Path, output: Path) -> None:
    with OutputFolder(output).held():
        manifest = Manifest.of(path)
        if manifest.files:
            if manifest.content not in {copy.content or manifest.content for copy in pick.copies}:
                raise OliveExtError(f"{path} was rebuilt just now. Select again.")
            if output.resolve() != path.resolve():
                copy_built(manifest, output)
            return
        source = Source.of(model_of(pick))
        # Olive 0.5 records settings that say nothing, and that today's passes would refuse.
        source = Source(source.type, {key: value for key, value in source.settings.items() if key != "hf_config"})
        deliver(Builder(PROVIDERS.get(pick.run.provider or "", CPU), None), source, output)
