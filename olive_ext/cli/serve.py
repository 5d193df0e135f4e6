"""Starts the server, and says where it is."""

from contextlib import closing
from typing import Any

from olive_ext.cli.generate import announce
from olive_ext.console import remark
from olive_ext.runtime.folder import read_folder
from olive_ext.runtime.model import Model
from olive_ext.serve.app import listen, make_app, make_server
from olive_ext.serve.guard import Access
from olive_ext.serve.service import MAX_BATCH, MAX_QUEUE, Service, usual_context


def run_server(
    location: str, name: str | None, access: Access, port: int, limits: tuple[int | None, ...], placing: dict[str, Any]
) -> None:
    folder, (context, max_batch, max_queue) = read_folder(location), limits
    with listen(access, port) as listener:
        model = Model(folder, context=context or usual_context(folder), max_batch=max_batch or MAX_BATCH, **placing)
        announce(model)
        name = name or folder.path.resolve().name
        with closing(Service(model, MAX_QUEUE if max_queue is None else max_queue)) as service:
            server = make_server(make_app(service, name, access))
            host = f"[{access.host}]" if ":" in access.host else access.host
            together = f"up to {model.max_batch} requests at once" if model.max_batch > 1 else "one request at a time"
            remark(
                f"Serving '{name}' at http://{host}:{listener.getsockname()[1]}, "
                f"{together}, with a context of {model.context} tokens."
            )
            server.run([listener])
