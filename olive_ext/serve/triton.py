"""Triton's routes, with one model that behaves as TensorRT-LLM's ensemble."""

from collections.abc import AsyncIterator, Mapping
from typing import Any

from fastapi import APIRouter, Request, Response

from olive_ext import __version__
from olive_ext.serve.ensemble import INPUTS, LISTS, NAME, OUTPUTS, VERSION, Ensemble
from olive_ext.serve.replies import Refusal, event, event_stream, json_reply
from olive_ext.serve.requests import RequestHandle, ServerState, read_body, read_json
from olive_ext.serve.service import Service
from olive_ext.serve.tensors import HEADER_LENGTH, output_tensors, read_inputs


def _described(kinds: Mapping[str, str]) -> list[dict[str, Any]]:
    return [{"name": name, "datatype": kind, "shape": [-1 if name in LISTS else 1]} for name, kind in kinds.items()]


def _require_model(request: Request, status: int = 404) -> None:
    name, version = request.path_params["model"], request.path_params.get("version", VERSION)
    if (name, version) != (NAME, VERSION):
        raise Refusal(status, f"There is no model '{name}' of version {version}; there is '{NAME}', version {VERSION}.")


def triton_routes(state: ServerState) -> APIRouter:
    server, model = APIRouter(prefix="/v2"), APIRouter()

    async def start(request: Request, fields: Ensemble) -> RequestHandle:
        _, service = state.find(request, Service)
        return await state.start(request, service, lambda model: [fields.prepare(model)], streamed=fields.stream)

    async def outputs(handle: RequestHandle, fields: Ensemble) -> dict[str, Any]:
        await handle.whole()
        return fields.outputs(handle.generations[0])

    @server.get("")
    async def server_metadata() -> Response:
        return json_reply({"name": "olive-ext", "version": __version__, "extensions": ["generate"]})

    @server.get("/health/live")
    @server.get("/health/ready")
    async def health() -> Response:
        return Response()

    @model.get("/ready")
    async def ready(request: Request) -> Response:
        _require_model(request, 400)
        state.find(request, Service)
        return Response()

    @model.get("")
    async def metadata(request: Request) -> Response:
        _require_model(request, 400)
        tensors = {"inputs": _described(INPUTS), "outputs": _described(OUTPUTS)}
        return json_reply({"name": NAME, "versions": [VERSION], "platform": "ensemble", **tensors})

    @model.post("/generate")
    async def generate(request: Request) -> Response:
        _require_model(request)
        fields = Ensemble.of(await read_json(request)).whole()
        return json_reply(fields.reply(await outputs(await start(request, fields), fields)))

    @model.post("/generate_stream")
    async def generate_stream(request: Request) -> Response:
        _require_model(request)
        fields = Ensemble.of(await read_json(request))
        handle = await start(request, fields)

        async def events() -> AsyncIterator[bytes]:
            if not fields.stream:
                yield event(fields.reply(await outputs(handle, fields)))
                return
            async for span in handle.spans():
                if span and span.start < span.stop:
                    yield event(fields.reply(fields.outputs(handle.generations[0], span.start, span.stop)))

        return event_stream(request.url.path, events())

    @model.post("/infer")
    async def infer(request: Request) -> Response:
        _require_model(request)
        inputs, wanted = read_inputs(await read_body(request), request.headers.get(HEADER_LENGTH))
        fields = Ensemble.of(inputs).whole()
        found = await outputs(await start(request, fields), fields)
        return json_reply(fields.reply({"outputs": output_tensors(found, wanted)}))

    for prefix in ("/models/{model}", "/models/{model}/versions/{version}"):
        server.include_router(model, prefix=prefix)
    return server
