"""A Hub on the loopback address, for the real huggingface_hub client."""

import hashlib
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.repos, self.gated, self.sent = {}, set(), {}
        self.token = None
        self.busy = {}
        """The status with which to refuse the next request of a kind: "api", "HEAD" or "range"."""
        threading.Thread(target=self.serve_forever, daemon=True).start()

    @property
    def environment(self):
        address = f"http://127.0.0.1:{self.server_port}"
        return {
            "HF_ENDPOINT": address,
            "HF_HOME": str(Path("hf").absolute()),
            "HF_HUB_CACHE": None,
            "HF_TOKEN": None,
            "HF_HUB_ETAG_TIMEOUT": "10",
            "HF_HUB_DISABLE_SYMLINKS": "1" if os.name == "nt" else None,
        }

    def publish(self, repo, folder, **extra):
        self.repos[repo] = {path.name: path.read_bytes() for path in Path(folder).iterdir()} | extra

    def stop(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        found = re.match(r"/(api/models/)?([^/]+/[^/?]+)(?:/\w+/[^/?]+/?([^?]*))?", self.path)
        allowed = not self.server.token or self.headers.get("Authorization") == f"Bearer {self.server.token}"
        if not found or found[2] not in self.server.repos or not allowed:
            return self.answer(401, X_Error_Code="RepoNotFound")
        is_api, repo, name = found.groups()
        kind = "api" if is_api else "range" if "Range" in self.headers else self.command
        if status := self.server.busy.pop(kind, None):
            return self.answer(status, Retry_After=0)
        files = self.server.repos[repo]
        commit = hashlib.sha1(b"".join(files.values())).hexdigest()
        if is_api:
            listing = {"id": repo, "sha": commit, "siblings": [{"rfilename": file} for file in files]}
            return self.answer(200, json.dumps(listing).encode())
        if repo in self.server.gated:
            return self.answer(403, X_Error_Code="GatedRepo")
        if name not in files:
            return self.answer(404, X_Error_Code="EntryNotFound")
        body, headers = files[name], {"X_Repo_Commit": commit, "ETag": f'"{hashlib.sha1(files[name]).hexdigest()}"'}
        if part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            body = body[int(part[1]) : int(part[2]) + 1]
        if self.command == "GET":
            self.server.sent[name] = self.server.sent.get(name, 0) + len(body)
        return self.answer(206 if part else 200, body, **headers)

    do_HEAD = do_GET
