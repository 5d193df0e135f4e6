"""Has Olive load a data config, and writes its samples as a text to calibrate on."""

import json
from itertools import islice
from pathlib import Path
from typing import Any

from olive.common.hf.utils import get_tokenizer
from olive.data.config import DataConfig
from olive.workflows.run.config import RunConfig

from olive_ext.common.files import make_folder, write_atomically
from olive_ext.errors import OliveExtError
from olive_ext.transforms.source import Source

_MOST_BATCHES = 1 << 16


def export_samples(config: dict[str, Any], source: Source, path: Path) -> None:
    try:
        # Olive fills in the model's name and task as it parses a workflow.
        (completed,) = RunConfig.model_validate(
            {"input_model": source.to_json(), "data_configs": [config]}
        ).data_configs
        loader = DataConfig.model_validate(completed).to_data_container().create_dataloader()
        tokenizer = get_tokenizer(source.location)
        texts = [
            text
            for inputs, *_ in islice(loader, _MOST_BATCHES)
            for text in tokenizer.batch_decode(inputs["input_ids"], skip_special_tokens=True)
        ]
    except Exception as error:  # a data config may run any code
        cause = str(error).strip().partition("\n")[0]
        raise OliveExtError(
            f"Olive cannot load the data config '{config['name']}' ({type(error).__name__}: {cause}). "
            "Mend it, or give a text file as 'calibration_data'."
        ) from error
    make_folder(path.parent)
    write_atomically(path, "".join(f"{json.dumps(text)}\n" for text in texts).encode())
