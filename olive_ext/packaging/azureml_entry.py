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
from olive_ext.serve.chat_completions import ChatCompletion, ChatReply
from olive_ext.serve.ensemble import Ensemble
from olive_ext.serve.fields import BadField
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
    """A body with `messages` is a chat request of OpenAI's, and any other one of the ensemble's."""
    try:
        given = parse_json(raw.encode(errors="replace"), "The request's body")
        fields = ChatCompletion.of(given) if "messages" in given else Ensemble.of(given)
        if fields.stream:
            raise BadField("This endpoint cannot honour 'stream'.", "stream")
        generations = [fields.prepare(_model)] if isinstance(fields, Ensemble) else fields.prepare(_model)
    except OliveExtError as error:
        return _refusal(error, 400)

    def cancel() -> None:
        for generation in generations:
            generation.cancel()

    _model.scheduler.waiting.extend(generations)
    timer = threading.Timer(_SECONDS, cancel)
    timer.start()
    try:
        reasons = [generation.wait().finish_reason for generation in generations]
    except OliveExtError as error:
        return _refusal(error, 500)
    finally:
        timer.cancel()
        cancel()
    if "cancelled" in reasons:
        return _refusal(f"The answer was not finished in {_SECONDS} s. Lower 'max_tokens'.", 408)
    if isinstance(fields, Ensemble):
        return fields.reply(fields.outputs(generations[0]))
    reply = ChatReply(fields, generations, fields.model or "model")
    return reply.head | {"choices": list(reply.choices()), "usage": reply.usage()}
