"""Starts the server, and says where it is."""

from contextlib import closing
from typing import Any

from olive_ext.cli.generate import announce
from olive_ext.common.console import remark
from olive_ext.serve.app import Server, listen, make_app
from olive_ext.serve.guard import Access
from olive_ext.serve.service import MAX_QUEUE, Service, load_for_serving


def run_server(
    location: str, name: str | None, access: Access, port: int, max_queue: int | None, loading: dict[str, Any]
) -> None:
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
