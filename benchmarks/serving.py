"""A built model behind `olive-ext serve`, and a client light enough to share its cores."""

import asyncio
import contextlib
import json
import re
import subprocess
from pathlib import Path

import psutil
from measure import script


def built(work: Path, source: Path, name: str, *options: str) -> Path:
    line = [script("olive-ext"), "run", "llama_v2_cpu", "-m", source, "-o", name, *options]
    subprocess.run(line, cwd=work, check=True, stdout=subprocess.DEVNULL)
    return work / name


def settle(process: psutil.Process) -> None:
    """Waits while a model that has just been loaded moves into huge pages."""
    while process.cpu_percent(0.5) > 4:
        pass


@contextlib.contextmanager
def server(folder: Path, threads: int, *options: str):
    line = [script("olive-ext"), "serve", folder, "--port", "0", "--threads", str(threads), *options]
    process = psutil.Popen(line, stderr=subprocess.PIPE, text=True)
    try:
        yield process, next(int(found[1]) for text in process.stderr if (found := re.search(r":(\d+),", text)))
    finally:
        for member in (*process.children(recursive=True), process):
            member.kill()


async def post(port: int, path: str, fields: dict, drop_after: float | None = None) -> list[dict] | None:
    """The reply, or each of its events. None if the connection was dropped first."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    body = json.dumps(fields).encode()
    writer.write(f"POST {path} HTTP/1.0\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body)
    try:
        head, _, reply = (await asyncio.wait_for(reader.read(), drop_after)).partition(b"\r\n\r\n")
    except TimeoutError:
        return None
    finally:
        writer.close()
    assert b" 200 " in head, reply
    parts = re.findall(rb"^data: (\{.*\})\n", reply, re.MULTILINE) if b"event-stream" in head else [reply]
    return list(map(json.loads, parts))
