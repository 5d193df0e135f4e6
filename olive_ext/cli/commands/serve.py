"""Starts the server, and says where it is."""

from __future__ import annotations

from contextlib import closing
from typing import Annotated, Any

import typer

from olive_ext.cli.options import Built, Context, DeviceId, Devices, ProviderName, Threads, placing_of
from olive_ext.common.console import remark
from olive_ext.olive_integration.hook import TYPE_CHECKING

if TYPE_CHECKING:
    from olive_ext.serve.guard import Access


def run_server(
    location: str, name: str | None, access: Access, port: int, max_queue: int | None, loading: dict[str, Any]
) -> None:
    from olive_ext.cli.answers import announce
    from olive_ext.serve.app import Server, listen, make_app
    from olive_ext.serve.service import MAX_QUEUE, Service, load_for_serving

    with listen(access, port) as listener:
        model = load_for_serving(location, **loading)
        announce(model)
        name = name or model.folder.path.resolve().name
        with closing(Service(model, MAX_QUEUE if max_queue is None else max_queue)) as service:
            server = Server(make_app(service, name, access), service)
            host = f"[{access.host}]" if ":" in access.host else access.host
            together = f"up to {model.max_batch} requests at once" if model.max_batch > 1 else "one request at a time"
            remark(
                f"Serving '{name}' at http://{host}:{listener.getsockname()[1]}, "
                f"{together}, with a context of {model.context} tokens."
            )
            server.run([listener])


def serve(
    folder: Built,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    host: Annotated[str, typer.Option(help="The address to bind. Any but loopback needs an API key.")] = "127.0.0.1",
    api_key: Annotated[str | None, typer.Option(envvar="OLIVE_EXT_API_KEY", help="Callers must send it.")] = None,
    allow_host: Annotated[list[str] | None, typer.Option(help="A host name to answer to. May be repeated.")] = None,
    name: Annotated[str | None, typer.Option(help="The model's name for OpenAI clients; else the folder's.")] = None,
    context: Context = None,
    max_batch: Annotated[int | None, typer.Option(min=1, max=1024, help="Requests at once; 32 if unset.")] = None,
    max_queue: Annotated[int | None, typer.Option(min=0, help="Requests that may wait; 128 if unset.")] = None,
    provider: ProviderName = None,
    device_id: DeviceId = None,
    devices: Devices = None,
    threads: Threads = None,
) -> None:
    """Serve Triton's and OpenAI's routes, metrics and a chat page.

    Example: olive-ext serve out --port 8000
    """
    from olive_ext.serve.guard import Access

    access = Access(host, api_key, allow_host or ())
    run_server(
        folder, name, access, port, max_queue, placing_of(locals()) | {"context": context, "max_batch": max_batch}
    )
