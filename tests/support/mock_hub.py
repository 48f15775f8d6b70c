"""A Hub on loopback that serves one repository to the Hub's own client."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
from detection.checkpoint_folders import as_bytes
from huggingface_hub import constants, file_download

REPO = "team/model"
PAGE = 8
LARGE = (".safetensors", ".onnx", "_data", ".data", ".weights")


def commit_of(files):
    return hashlib.sha1(repr(files).encode()).hexdigest()


def tree_entry(name, content):
    body = as_bytes(content)
    entry = {"type": "file", "path": name, "size": len(body)}
    entry["oid"] = hashlib.sha1(b"blob %d\0%s" % (len(body), body)).hexdigest()
    if name.endswith(LARGE):
        entry["lfs"] = {"oid": hashlib.sha256(body).hexdigest(), "size": len(body), "pointerSize": 1}
    return entry


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        path = unquote(url.path)
        hub.requests.append((self.command, path, self.headers))
        failure = hub.next_failures.pop(0) if hub.next_failures else hub.failure
        if failure == "hang up":
            return None
        if failure:
            return self.answer(failure, hub.failure_headers)
        routes = {
            f"/api/models/{REPO}/revision/": self.info,
            f"/api/models/{REPO}/tree/": self.tree,
            f"/{REPO}/resolve/": self.file,
        }
        start = next((start for start in routes if path.startswith(start)), None)
        if start is None:
            return self.answer(404, {"X-Error-Code": "RepoNotFound"})
        revision, _, name = path.removeprefix(start).partition("/")
        revisions = hub.revisions | {commit_of(files): files for files in hub.revisions.values()}
        if revision not in revisions:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        return routes[start](revisions[revision], name)

    def do_HEAD(self):
        self.do_GET()

    def info(self, files, _):
        siblings = [{"rfilename": name} for name in files][: self.server.most_siblings]
        info = {"id": REPO, "sha": commit_of(files), "siblings": siblings, "pipeline_tag": "summarization"}
        self.answer(200, body=json.dumps(info).encode())

    def tree(self, files, _):
        if not self.server.has_trees:
            return self.answer(404)
        url = urlsplit(self.path)
        start = int(parse_qs(url.query).get("cursor", [0])[0])
        link = {"Link": f'<{constants.ENDPOINT}{url.path}?cursor={start + PAGE}>; rel="next"'}
        page = [tree_entry(*file) for file in files.items()][start : start + PAGE]
        return self.answer(200, link if start + PAGE < len(files) else {}, json.dumps(page).encode())

    def file(self, files, name):
        hub = self.server
        if hub.gate and self.headers["Authorization"] != f"Bearer {hub.gate}":
            return self.answer(401, {"X-Error-Code": "GatedRepo"})
        body, entry = as_bytes(files[name]), tree_entry(name, files[name])
        headers = {"X-Repo-Commit": commit_of(files), "ETag": entry.get("lfs", entry)["oid"]}
        if hub.xet_store is not None and "lfs" in entry:
            xet_hash = hashlib.sha3_256(body).hexdigest()
            hub.xet_store[xet_hash] = lambda: hub.sent(name, body)
            headers |= {"X-Xet-Hash": xet_hash, "X-Xet-Refresh-Route": f"{constants.ENDPOINT}/unused"}
        return self.answer(200, headers, hub.sent(name, body) if self.command == "GET" else body)

    def answer(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in {**(headers or {}), "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        """Keep stderr clear, so that tests can check that the client does."""


class MockHub(ThreadingHTTPServer):
    """`failure` answers every request, after `next_failures` have answered one each. `pauses` were asked for."""

    failure = failure_headers = gate = most_siblings = xet_store = None
    has_trees = True

    def __init__(self, monkeypatch):
        super().__init__(("127.0.0.1", 0), Handler)
        self.revisions, self.requests, self.next_failures, self.pauses, self.to_damage = {}, [], [], [], []
        self._monkeypatch = monkeypatch

    def sent(self, name, body):
        if name not in self.to_damage:
            return body
        self.to_damage.remove(name)
        return body[:-1] + bytes([body[-1] ^ 1])

    def use_xet(self):
        """Only the transfer of chunks is replaced, so the client lays its cache out as it does for real."""

        def xet_get(incomplete_path, xet_file_data, **_):
            incomplete_path.write_bytes(self.xet_store[xet_file_data.file_hash]())

        self.xet_store = {}
        self._monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
        self._monkeypatch.setattr(file_download, "xet_get", xet_get)

    def stop(self):
        self.shutdown()
        self.server_close()

    @property
    def downloaded(self):
        return {path.split("/", 5)[5] for _, path, _ in self.requests if "/resolve/" in path}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = MockHub(monkeypatch)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr("onnxproof.detection.hub_requests.sleep", server.pauses.append)
    monkeypatch.chdir(tmp_path)
    yield server
    server.stop()
