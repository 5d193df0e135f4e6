"""Starts the server, and says where it is."""

from contextlib import ExitStack, closing
from typing import Annotated, Any

import typer

from olive_ext.cli.options import (
    Context,
    DeviceId,
    Devices,
    Draft,
    NoSpeculation,
    ProviderName,
    Threads,
    decoding_of,
    placing_of,
)
from olive_ext.common.console import remark
from olive_ext.olive_integration.hook import TYPE_CHECKING

if TYPE_CHECKING:
    from olive_ext.serve.guard import Access


def run_server(access: Access, port: int, max_queue: int | None, loading: dict[str, Any]) -> None:
    from olive_ext.cli.answers import announce
    from olive_ext.runtime.model import Model
    from olive_ext.serve.app import Server, listen, make_app
    from olive_ext.serve.service import MAX_QUEUE, Service
    from olive_ext.serve.sharing import load_together

    max_queue = MAX_QUEUE if max_queue is None else max_queue
    with listen(access, port) as listener, ExitStack() as services:
        models, host = load_together(**loading), f"[{access.host}]" if ":" in access.host else access.host
        served = {
            name: services.enter_context(closing(Service(model, max_queue))) if isinstance(model, Model) else model
            for name, model in models.items()
        }
        server = Server(make_app(served, access, max_queue), services.close)
        for name, model in models.items():
            announce(model)
            if not isinstance(model, Model):
                how = "for embeddings"
            else:
                how = f"up to {model.max_batch} requests at once" if model.max_batch > 1 else "one request at a time"
            remark(
                f"Serving '{name}' at http://{host}:{listener.getsockname()[1]}, "
                f"{how}, with a context of {model.context} tokens."
            )
        server.run([listener])


def serve(
    folders: Annotated[list[str], typer.Argument(metavar="DIR...", help="Built models, for chat or embeddings.")],
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    host: Annotated[str, typer.Option(help="The address to bind. Any but loopback needs an API key.")] = "127.0.0.1",
    api_key: Annotated[str | None, typer.Option(envvar="OLIVE_EXT_API_KEY", help="Callers must send it.")] = None,
    allow_host: Annotated[list[str] | None, typer.Option(help="A host name to answer to. May be repeated.")] = None,
    name: Annotated[list[str] | None, typer.Option(help="Each model's name for clients; else its folder's.")] = None,
    context: Context = None,
    max_batch: Annotated[int | None, typer.Option(min=1, max=1024, help="Requests at once; 32 if unset.")] = None,
    max_queue: Annotated[int | None, typer.Option(min=0, help="Requests that may wait; 128 if unset.")] = None,
    draft: Draft = None,
    no_speculation: NoSpeculation = False,
    provider: ProviderName = None,
    device_id: DeviceId = None,
    devices: Devices = None,
    threads: Threads = None,
) -> None:
    """Serve Triton's and OpenAI's routes, metrics and a chat page.

    Example: olive-ext serve out --port 8000
    """
    from olive_ext.serve.guard import Access

    loading = placing_of(locals()) | {"locations": folders, "names": name or (), "context": context}
    loading |= {"max_batch": max_batch, "decoding": decoding_of(locals())}
    run_server(Access(host, api_key, allow_host or ()), port, max_queue, loading)
