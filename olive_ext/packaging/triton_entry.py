"""Triton's Python model. It runs on the copy of olive-ext's runtime that lies beside it."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

from olive_ext.errors import OliveExtError
from olive_ext.serve.ensemble import OUTPUTS, Ensemble
from olive_ext.serve.service import Service, load_for_serving

_FINAL = triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL


def _fields(request: Any) -> Ensemble:
    given = json.loads(request.parameters() or "{}")  # where Triton puts the fields that are no inputs
    for tensor in request.inputs():
        values = tensor.as_numpy().ravel().tolist()
        given[tensor.name()] = [value.decode() if isinstance(value, bytes) else value for value in values]
    return Ensemble.of(given)


def _response(outputs: dict[str, Any]) -> Any:
    arrays = {
        name: np.array([value.encode()], object) if OUTPUTS[name] == "BYTES" else np.array(value, np.float32, ndmin=1)
        for name, value in outputs.items()
    }
    return triton.InferenceResponse([triton.Tensor(name, array) for name, array in arrays.items()])


def _failure(error: Exception, code: Any) -> Any:
    return triton.InferenceResponse([], triton.TritonError(str(error), code))


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        here = Path(__file__).parent
        model = load_for_serving(here / "built", **json.loads((here / "settings.json").read_bytes()))
        triton.Logger.log_info(f"olive-ext runs on {model.place}.")
        self._service = Service(model)

    def _start(self, request: Any, sender: Any) -> None:
        fields = _fields(request)
        generation, sent = fields.prepare(self._service.model), 0

        def on_change() -> None:
            nonlocal sent
            count = len(generation.pieces)
            if generation.error:
                sender.send(_failure(generation.error, triton.TritonError.INTERNAL), _FINAL)
            elif generation.finish_reason:
                sender.send(_response(fields.outputs(generation, sent, count)), _FINAL)
            elif sender.is_cancelled():
                generation.cancel()
            elif fields.stream and generation.pieces[-1].text:
                sender.send(_response(fields.outputs(generation, sent, count)))
                sent = count

        generation.on_change = on_change
        self._service.submit(generation)

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            sender = request.get_response_sender()
            try:
                self._start(request, sender)
            except (OliveExtError, UnicodeDecodeError) as error:
                sender.send(_failure(error, triton.TritonError.INVALID_ARG), _FINAL)

    def finalize(self) -> None:
        self._service.close()
