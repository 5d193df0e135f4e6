"""Azure ML's scoring script. It runs on the copy of olive-ext's runtime that lies beside it."""

import json
import os
import sys
import threading
from pathlib import Path
from typing import Any

from azureml_inference_server_http.api.aml_response import AMLResponse

sys.path.insert(0, str(Path(__file__).parent))  # which the server does not do

from olive_ext.common.documents import parse_json
from olive_ext.errors import OliveExtError
from olive_ext.formats.manifest import Manifest
from olive_ext.runtime.model import Model
from olive_ext.serve.ensemble import Ensemble
from olive_ext.serve.service import load_for_serving

_SECONDS = 175
"""Azure gives a request up after 180, and the next one should not wait for an answer that nobody will get."""
_model: Model


def init() -> None:
    global _model
    given = Path(os.environ["AZUREML_MODEL_DIR"])  # in Azure the folder is one level further down
    folder = next((path for path in (given, *sorted(given.iterdir())) if Manifest.of(path).spec), given)
    settings = json.loads(Path(__file__).with_name("settings.json").read_bytes())
    _model = load_for_serving(folder, **{"max_batch": 2, **settings})


def _refusal(error: object, status: int) -> Any:
    return AMLResponse({"error": str(error)}, status, json_str=True)


def run(raw: str) -> Any:
    try:
        fields = Ensemble.of(parse_json(raw.encode(errors="replace"), "The request's body")).whole()
        generation = fields.prepare(_model)
    except OliveExtError as error:
        return _refusal(error, 400)
    _model.scheduler.waiting.append(generation)
    timer = threading.Timer(_SECONDS, generation.cancel)
    timer.start()
    try:
        generation.wait()
    except OliveExtError as error:
        return _refusal(error, 500)
    finally:
        timer.cancel()
    if generation.finish_reason == "cancelled":
        return _refusal(f"The answer was not finished in {_SECONDS} s. Lower 'max_tokens'.", 408)
    return fields.reply(fields.outputs(generation))
