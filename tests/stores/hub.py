"""A stand-in for the Hugging Face Hub: commits, the tree's pages, and large files on a CDN."""

import hashlib
import json
import re
from datetime import datetime, timezone
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, parse_qsl, quote, unquote, urlsplit

REPOSITORY = "owner/corpus"
TOKEN = "hf_SECRETtoken"
_LARGE, _PAGE = 10_000, 3


class Hub(ThreadingHTTPServer):
    """One private dataset. Its CDN is the same server under the name localhost."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits, self.refs, self.blobs = {}, {}, {}
        self.gated = False
        self.paths = []
        self.signature = "SECRET"
        """Changing it makes the CDN's URLs expire."""

    def commit(self, files, ref="main"):
        before = self.commits[self.refs[ref]][1] if ref in self.refs else {}
        sha = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        digests = {path: hashlib.sha256(data).hexdigest() for path, data in files.items()}
        self.blobs |= {digests[path]: data for path, data in files.items()}
        self.commits[sha] = (datetime.now(timezone.utc), before | digests)
        self.refs[ref] = sha
        return sha

    def handle_error(self, request, client_address):
        """Clients hang up on purpose."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        hub.paths.append(url.path)
        if found := re.fullmatch(r"/cdn/(\w+)", url.path):
            # As S3 does when a signed URL comes with a token too.
            if "Authorization" in self.headers:
                return self._answer(400)
            signed = dict(parse_qsl(url.query))
            asked = self.headers["Range"]
            if signed["Signature"] != hub.signature or signed.get("Range", asked) != asked:
                return self._answer(403)
            return self._file(hub.blobs[found[1]], '"the-cdn-has-its-own"')
        route = r"(?:/api)?/datasets/([^/]+/[^/]+)/(revision|tree|resolve)/([^/]+)/?(.*)"
        repository, verb, revision, path = map(unquote, re.fullmatch(route, url.path).groups())
        if repository != REPOSITORY or self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self._answer(401, {"X-Error-Code": "RepoNotFound"})
        sha = hub.refs.get(revision, revision)
        if sha not in hub.commits:
            return self._answer(404, {"X-Error-Code": "RevisionNotFound"})
        time, files = hub.commits[sha]
        if verb == "revision":
            moment = time.strftime("%Y-%m-%dT%H:%M:%S.000Z")
            return self._json({"id": repository, "sha": sha, "lastModified": moment})
        if verb == "tree":
            return self._tree(files, path, url)
        if hub.gated:
            return self._answer(403, {"X-Error-Code": "GatedRepo"})
        if path not in files:
            return self._answer(404, {"X-Error-Code": "EntryNotFound"})
        data, tag = hub.blobs[files[path]], f'"{files[path]}"'
        if len(data) < _LARGE:
            return self._file(data, tag, {"X-Repo-Commit": sha})
        port = self.headers["Host"].split(":")[1]
        location = f"http://localhost:{port}/cdn/{files[path]}?Signature={hub.signature}"
        if "Range" in self.headers:
            location += f"&Range={self.headers['Range']}"
        linked = {"X-Linked-Etag": tag, "X-Linked-Size": len(data), "X-Repo-Commit": sha}
        return self._answer(302, {"Location": location, **linked})

    do_HEAD = do_GET

    def _tree(self, files, folder, url):
        prefix = f"{folder}/".lstrip("/")
        inside = [path[len(prefix) :].partition("/") for path in files if path.startswith(prefix)]
        entries = sorted({(name, "directory" if slash else "file") for name, slash, _ in inside})
        if not entries:
            return self._answer(404, {"X-Error-Code": "EntryNotFound"})
        start = int(parse_qs(url.query).get("cursor", [0])[0])
        more = f"http://{self.headers['Host']}{quote(url.path, safe='/%')}?cursor={start + _PAGE}"
        page = [
            {"type": kind, "path": prefix + name, **self._describe(files.get(prefix + name))}
            for name, kind in entries[start : start + _PAGE]
        ]
        link = {"Link": f'<{more}>; rel="next"'} if entries[start + _PAGE :] else {}
        return self._json(page, link)

    def _describe(self, digest):
        if digest is None:
            return {"oid": "0" * 40, "size": 0}
        size = len(self.server.blobs[digest])
        if size < _LARGE:
            return {"oid": digest, "size": size}
        lfs = {"oid": digest, "size": size, "pointerSize": 130}
        return {"oid": "0" * 40, "size": size, "lfs": lfs}

    def _file(self, data, tag, headers=None):
        headers = {"ETag": tag, **(headers or {})}
        if not (span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            return self._answer(200, headers, data)
        start, stop = int(span[1]), min(int(span[2]) + 1, len(data))
        if start >= len(data):
            return self._answer(416)
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(data)}"
        return self._answer(206, headers, data[start:stop])

    def _json(self, value, headers=None):
        self._answer(200, headers, json.dumps(value).encode())

    def _answer(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
