"""A Hub on the loopback address, for the real huggingface_hub client. It can be slow, fail and redirect."""

import hashlib
import json
import mmap
import os
import re
import threading
import time
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import xxhash

_PIECE = 1 << 18


class _Server(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, hub):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.hub, self.address = hub, f"http://127.0.0.1:{self.server_port}"
        self.tokens = set()
        """Every Authorization header that it was sent."""
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def handle_error(self, *_):
        """Clients are killed on purpose."""


class Hub:
    def __init__(self):
        self.revisions, self.gated, self.sent = {}, set(), Counter()
        self.token = None
        self.busy = {}
        """The status with which to refuse the next request of a kind: "api", "HEAD" or "range"."""
        self.redirects = False
        """Whether weights come from a second server, as the real Hub's do."""
        self.serves_ranges = True
        self.rate, self.latency = None, 0
        """Bytes a second over all connections, and seconds before each answer."""
        self.on_range = lambda name, start: None
        """May return a status to answer with, or "drop" or "hang up" for a connection that ends in or before it."""
        self.most_at_once = self._sending = self._free_at = 0
        self._turn = threading.Lock()
        self.front, self.cdn = _Server(self), _Server(self)

    @property
    def environment(self):
        return {
            "HF_ENDPOINT": self.front.address,
            "HF_HOME": str(Path("hf").absolute()),
            "HF_HUB_CACHE": None,
            "HF_TOKEN": None,
            "HF_HUB_ETAG_TIMEOUT": "10",
            "HF_HUB_DISABLE_SYMLINKS": "1" if os.name == "nt" else None,
        }

    def publish(self, repo, folder, prefix="", **extra):
        """Returns the files of the new revision, in which a test may replace one."""
        files = {prefix + path.name: _content(path) for path in Path(folder).iterdir() if path.is_file()} | extra
        files = {name: (content, xxhash.xxh3_128_hexdigest(content)) for name, content in files.items()}
        commit = hashlib.sha1("".join(tag for _, tag in files.values()).encode()).hexdigest()
        self.revisions[repo, "main"] = self.revisions[repo, commit] = commit, files
        return files

    def send(self, name, body, stream):
        with self._turn:
            self._sending += 1
            self.most_at_once = max(self.most_at_once, self._sending)
        try:
            for start in range(0, len(body), _PIECE):
                piece = body[start : start + _PIECE]
                with self._turn:
                    self.sent[name] += len(piece)
                    due = self._free_at = max(self._free_at, time.monotonic()) + len(piece) / (self.rate or 1e99)
                time.sleep(max(due - time.monotonic(), 0))
                stream.write(piece)
        finally:
            with self._turn:
                self._sending -= 1

    def stop(self):
        for server in (self.front, self.cdn):
            server.shutdown()
            server.server_close()


def _content(path):
    if path.stat().st_size < 1 << 26:
        return path.read_bytes()
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", name=None, **headers):
        self.send_response(status)
        for key, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(key.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):
                self.server.hub.send(name, body, self.wfile)

    def do_GET(self):
        hub, token = self.server.hub, self.headers.get("Authorization")
        self.server.tokens.add(token)
        time.sleep(hub.latency)
        found = re.match(r"/(api/models/)?([^/]+/[^/?]+)(?:/\w+/([^/?]+)/?([^?]*))?", self.path)
        allowed = not hub.token or token == f"Bearer {hub.token}" or self.server is hub.cdn
        if not found or (found[2], "main") not in hub.revisions or not allowed:
            return self.answer(401, X_Error_Code="RepoNotFound")
        is_api, repo, revision, name = found.groups()
        kind = "api" if is_api else "range" if "Range" in self.headers else self.command
        if status := hub.busy.pop(kind, None):
            return self.answer(status, Retry_After=0)
        if (repo, revision or "main") not in hub.revisions:
            return self.answer(404, X_Error_Code="RevisionNotFound")
        commit, files = hub.revisions[repo, revision or "main"]
        if is_api:
            listing = {"id": repo, "sha": commit, "siblings": [{"rfilename": file} for file in files]}
            return self.answer(200, json.dumps(listing).encode())
        if repo in hub.gated:
            return self.answer(403, X_Error_Code="GatedRepo")
        if name not in files:
            return self.answer(404, X_Error_Code="EntryNotFound")
        content, tag = files[name]
        if hub.redirects and self.server is hub.front and name.endswith((".safetensors", ".bin")):
            linked = {"X_Repo_Commit": commit, "X_Linked_Etag": f'"{tag}"', "X_Linked_Size": len(content)}
            return self.answer(302, Location=hub.cdn.address + self.path, **linked)
        return self.give(name, memoryview(content), X_Repo_Commit=commit, ETag=f'"{tag}"')

    def give(self, name, content, **headers):
        part = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if not (part and self.server.hub.serves_ranges):
            return self.answer(200, content, name, **headers)
        start, stop = int(part[1]), min(int(part[2] or len(content)) + 1, len(content))
        if start >= len(content):
            return self.answer(416, Content_Range=f"bytes */{len(content)}")
        fault = self.server.hub.on_range(name, start)
        if isinstance(fault, int):
            return self.answer(fault, Retry_After=0)
        self.close_connection = bool(fault)
        headers |= {"Content_Range": f"bytes {start}-{stop - 1}/{len(content)}", "Content_Length": stop - start}
        if fault != "hang up":
            self.answer(206, content[start : (start + stop) // 2 if fault else stop], name, **headers)

    do_HEAD = do_GET
