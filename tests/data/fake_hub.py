"""A stand-in for the Hugging Face hub, on this machine, with one dataset."""

import hashlib
import json
import re
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

NAME = "owner/corpus"


class FakeHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.requests = {}, []
        self.fails = lambda path: None  # or the status to answer with

    def commit(self, files):
        self.commits[revision := hashlib.sha1(f"{self.url} {len(self.commits)}".encode()).hexdigest()] = files
        return revision


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(path := unquote(urlsplit(self.path).path))
        if status := self.server.fails(path):
            return self.answer(status)
        if not (found := re.fullmatch(rf"(?:/api)?/datasets/{NAME}(?:/([\w-]+)/(\w+)/?(.*))?", path)):
            return self.answer(404, X_Error_Code="RepoNotFound")
        action, revision, name = found.groups()
        revision = list(self.server.commits)[-1] if revision in (None, "main") else revision
        if (files := self.server.commits.get(revision)) is None:
            return self.answer(404, X_Error_Code="RevisionNotFound")
        blobs = {file: hashlib.sha1(content).hexdigest() for file, content in files.items()}
        if action in (None, "revision"):
            return self.answer(200, {"id": NAME, "sha": revision})
        if action == "tree" and not name:
            return self.answer(
                200, [{"type": "file", "path": f, "size": len(files[f]), "oid": blobs[f]} for f in files]
            )
        if action == "paths-info":
            return self.answer(200, [])
        if name not in files:
            return self.answer(404, X_Error_Code="EntryNotFound", X_Repo_Commit=revision)
        start, stop = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "bytes=0-")).groups()
        body = files[name][int(start) : int(stop) + 1 if stop else None]
        return self.answer(206 if "Range" in self.headers else 200, body, ETag=blobs[name], X_Repo_Commit=revision)

    do_HEAD = do_POST = do_GET


@contextmanager
def serving(monkeypatch, cache):
    """Points the libraries at the stand-in, and turns off their calls to any other host."""
    import datasets
    from huggingface_hub import constants

    with FakeHub() as hub:
        for module, settings in {
            datasets.config: {
                "HF_ENDPOINT": hub.url,
                "HUB_DATASETS_URL": hub.url + "/datasets/{repo_id}/resolve/{revision}/{path}",
                "HF_DATASETS_CACHE": cache / "datasets",
                "DOWNLOADED_DATASETS_PATH": cache / "downloads",
                "HF_HUB_OFFLINE": False,
                "HF_UPDATE_DOWNLOAD_COUNTS": False,
                "USE_PARQUET_EXPORT": False,
            },
            constants: {
                "ENDPOINT": hub.url,
                "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
                "HF_HUB_CACHE": str(cache / "hub"),
                "HF_HUB_OFFLINE": False,
                "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
                "HF_HUB_DISABLE_TELEMETRY": True,
            },
        }.items():
            for name, value in settings.items():
                monkeypatch.setattr(module, name, value)
        connect = socket.getaddrinfo

        def only_here(host, *arguments, **options):
            assert host == "127.0.0.1", f"the test would have called {host}"
            return connect(host, *arguments, **options)

        monkeypatch.setattr(socket, "getaddrinfo", only_here)
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
