"""A loopback stand-in for the Hugging Face Hub, which the real client can talk to, and which can have a bad day."""

import hashlib
import json
import re
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

TOKEN = "hf_standin"
CHUNK = 1 << 14


@dataclass
class Repo:
    files: dict[str, bytes]
    downloads: int = 0
    likes: int = 0
    updated: str = "2025-01-01T00:00:00.000Z"
    family: str = "llama"
    parameters: int = 135_000_000
    task: str = "text-generation"
    gated: bool = False
    approved: bool = True

    def __post_init__(self):
        self._entries = {}

    def entry(self, path):
        data = self.files[path]
        if self._entries.get(path, (None,))[0] is not data:
            entry = {"type": "file", "path": path, "size": len(data), "oid": "0" * 40}
            if path.endswith((".gguf", ".safetensors", ".bin")):
                entry["lfs"] = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 134}
            else:
                entry["oid"] = hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
            self._entries[path] = data, entry
        return self._entries[path][1]

    @property
    def commit(self):
        return hashlib.sha1(json.dumps([self.entry(path) for path in self.files]).encode()).hexdigest()


@dataclass
class Seen:
    path: str
    headers: dict[str, str]
    sent: int = 0

    @property
    def is_transfer(self):
        """A download asks for a file to its end; a verdict asks for closed ranges."""
        return "/resolve/" in self.path and self.headers.get("range", "-").endswith("-")


@dataclass
class StandIn:
    repos: dict[str, Repo] = field(default_factory=dict)
    seen: list[Seen] = field(default_factory=list)
    status: int | None = None  # answer everything with this
    portal: bool = False  # answer everything with a web page
    hang: bool = False  # answer nothing
    ignore_range: bool = False
    redirect: str | None = None  # files are served by this other host
    corrupt: int = 0  # how many transfers get a wrong byte
    drop_at: list[int] = field(default_factory=list)  # successive transfers break off at these offsets
    hold_at: int | None = None  # transfers stall at this offset, until it is None again
    bytes_per_second: float | None = None
    tls: object = None

    def __enter__(self):
        self.holding, self.closing = threading.Event(), threading.Event()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        if self.tls:
            self._server.socket = self.tls.wrap_socket(self._server.socket, server_side=True)
        self.url = f"{'https' if self.tls else 'http'}://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self._server.shutdown()
        self._server.server_close()

    def transfers(self, name=".gguf"):
        return [seen for seen in self.seen if seen.is_transfer and seen.path.endswith(name)]


class _Server(ThreadingHTTPServer):
    def handle_error(self, request, address):
        if not isinstance(sys.exception(), OSError):  # clients hang up whenever they like
            super().handle_error(request, address)


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub, address = self.server.hub, urlsplit(self.path)
        path, query = unquote(address.path), parse_qs(address.query)
        self.seen = Seen(path, {name.lower(): value for name, value in self.headers.items()})
        hub.seen.append(self.seen)
        while hub.hang:
            if hub.closing.wait(0.01):
                return None
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        if hub.portal:
            return self.answer(200, b"<html>Welcome to the hotel</html>")
        if hub.status:
            return self.answer(hub.status, {"error": "no"}, {"Retry-After": "42"})
        if token not in ("", TOKEN):
            return self.answer(401, {}, {"X-Error-Message": "Invalid credentials in Authorization header"})
        if path == "/api/whoami-v2":
            return self.answer(200, {"name": "user", "auth": {"accessToken": {"displayName": "read", "role": "read"}}})
        if path == "/api/models":
            return self.search(query)
        api, name, rest = re.fullmatch(r"(/api/models)?/([^/]+/[^/]+)(.*)", path, re.DOTALL).groups()
        name = next((known for known in hub.repos if known.lower() == name.lower()), name)
        if (repo := hub.repos.get(name)) is None:
            return self.answer(404 if token else 401, {}, {"X-Error-Code": "RepoNotFound"})
        barred = repo.gated and not (token and repo.approved)
        if api and rest.startswith("/tree/"):
            listing = json.dumps([repo.entry(file) for file in repo.files])
            return self.answer(200, (re.sub("[0-9a-f]{64}", "*" * 64, listing) if barred else listing).encode())
        if api:
            return self.answer(200, describe(name, repo) | {"sha": repo.commit, "cardData": {"license": "apache-2.0"}})
        _, _, revision, file = rest.split("/", 3)
        if barred and file != "README.md":
            return self.answer(403 if token else 401, {}, {"X-Error-Code": "GatedRepo"})
        if revision not in ("main", repo.commit):
            return self.answer(404, {}, {"X-Error-Code": "RevisionNotFound"})
        if file not in repo.files:
            return self.answer(404, {}, {"X-Error-Code": "EntryNotFound"})
        if hub.redirect:
            return self.answer(302, b"", {"Location": hub.redirect + address.path})
        return self.serve(repo.files[file])

    def search(self, query):
        words = query.get("search", [""])[0].lower().split()
        found = [
            describe(name, repo)
            for name, repo in self.server.hub.repos.items()
            if all(word in name.lower() for word in words)
            and (query.get("filter") != ["gguf"] or any(file.endswith(".gguf") for file in repo.files))
        ]
        self.answer(200, sorted(found, key=lambda model: model[query["sort"][0]], reverse=True))

    def answer(self, status, body, headers=None, length=None):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in ({"Content-Length": str(length or len(body))} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def serve(self, data):
        hub, transfer = self.server.hub, self.seen.is_transfer and self.seen.path.endswith((".gguf", ".safetensors"))
        asked = None if hub.ignore_range else re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        start, end = (int(asked[1]), int(asked[2] or len(data) - 1) + 1) if asked else (0, len(data))
        headers = {"Content-Range": f"bytes {start}-{end - 1}/{len(data)}"} if asked else {}
        self.answer(206 if asked else 200, b"", headers, end - start)
        if transfer and hub.corrupt:
            hub.corrupt, data = hub.corrupt - 1, data[:-1] + bytes([data[-1] ^ 1])
        if transfer and hub.drop_at:
            end = hub.drop_at.pop(0)
        with suppress(OSError):
            for at in range(start, end, CHUNK):
                while transfer and hub.hold_at is not None and start < hub.hold_at <= at:
                    hub.holding.set()
                    if hub.closing.wait(0.01):
                        return
                self.seen.sent += self.wfile.write(data[at : min(end, at + CHUNK)])
                if transfer and hub.bytes_per_second:
                    time.sleep(CHUNK / hub.bytes_per_second)


def describe(name, repo):
    return {
        "id": name,
        "downloads": repo.downloads,
        "likes": repo.likes,
        "lastModified": repo.updated,
        "gated": "manual" if repo.gated else False,
        "pipeline_tag": repo.task,
        "gguf": {"total": repo.parameters, "architecture": repo.family},
    }
