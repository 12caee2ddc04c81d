"""A package index for pip and npm on loopback, which makes its packages from FOLDER/releases.json.

It prints its port, and logs each request to FOLDER/requests. A file's URL redirects to a second port, as to another
host. If FOLDER/credential exists, the first port wants that as `Authorization`. If
FOLDER/identity.pem exists, the first port speaks TLS. It also answers as a proxy, for any host.
"""

import base64
import gzip
import hashlib
import io
import json
import ssl
import sys
import tarfile
import threading
import zipfile
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

FOLDER = Path(sys.argv[1])


def tarball(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, text in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(text.encode())
            archive.addfile(entry, io.BytesIO(text.encode()))
    return gzip.compress(buffer.getvalue(), mtime=0)


def manifest(release):
    return {"name": release["name"], "version": release["version"], **release.get("manifest", {})}


def build(release):
    """Returns the name and the content of a release's file."""
    stem = f"{release['name']}-{release['version']}"
    files = release.get("files", {})
    if release["kind"] == "npm":
        files = {"package.json": json.dumps(manifest(release)), **files}
        return f"{stem}.tgz", tarball({f"package/{name}": text for name, text in files.items()})
    metadata = f"Metadata-Version: 2.1\nName: {release['name']}\nVersion: {release['version']}\n"
    metadata += "".join(f"Requires-Dist: {each}\n" for each in release.get("requires", []))
    if release["kind"] == "sdist":
        return f"{stem}.tar.gz", tarball({f"{stem}/PKG-INFO": metadata, f"{stem}/setup.py": ""})
    files = {
        f"{release['name']}.py": f"VERSION = '{release['version']}'\ndef main(): print('command', VERSION)\n",
        f"{stem}.dist-info/METADATA": metadata,
        f"{stem}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{stem}.dist-info/entry_points.txt": f"[console_scripts]\n{release['name']} = {release['name']}:main\n",
        **files,
    }
    record = f"{stem}.dist-info/RECORD"
    files[record] = "".join(f"{name},,\n" for name in [*files, record])
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, text in files.items():
            archive.writestr(zipfile.ZipInfo(name), text)
    return f"{stem}-py3-none-any.whl", buffer.getvalue()


def uploaded(release):
    days = release.get("days_old", 30)
    return None if days is None else (datetime.now(UTC) - timedelta(days=days)).isoformat()


def promised(release):
    """The name and the content that a listing describes, which a tampered file does not have."""
    return build({**release, "files": {}} if release.get("tampered") else release)


def python_page(releases):
    def entry(release):
        name, content = promised(release)
        return {
            "filename": name,
            "url": f"/files/{name}",
            "hashes": {"sha256": hashlib.sha256(content).hexdigest()},
            "size": release.get("size", len(content)),
            "upload-time": uploaded(release),
        }

    return {"meta": {"api-version": "1.1"}, "files": [entry(release) for release in releases]}


def npm_page(releases, host):
    def entry(release):
        name, content = promised(release)
        integrity = "sha512-" + base64.b64encode(hashlib.sha512(content).digest()).decode()
        return {
            **manifest(release),
            "dist": {"tarball": f"http://{host}/files/{name}", "integrity": integrity},
        }

    return {
        "name": releases[0]["name"],
        "dist-tags": {"latest": releases[-1]["version"]},
        "versions": {release["version"]: entry(release) for release in releases},
        "time": {release["version"]: uploaded(release) for release in releases},
    }


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        given = self.headers.get("Authorization")
        with (FOLDER / "requests").open("a") as log:
            log.write(f"{self.command} {self.path} {given}\n")
        releases = json.loads((FOLDER / "releases.json").read_text())
        area, name = unquote(urlsplit(self.path).path).strip("/").split("/", 1)
        named = [
            each
            for each in releases
            if each["name"] == name and (each["kind"] == "npm") == (area == "npm")
        ]
        credential = FOLDER / "credential"
        if area == "stored":
            self.answer(200, dict(map(build, releases))[name])
        elif credential.exists() and given != credential.read_text():
            self.answer(401)
        elif area == "files":
            self.answer(302, Location=f"http://127.0.0.1:{storage.server_port}/stored/{name}")
        elif not named:
            self.answer(404)
        else:
            page = npm_page(named, self.headers["Host"]) if area == "npm" else python_page(named)
            self.answer(
                200,
                json.dumps(page).encode(),
                **{"Content-Type": "application/vnd.pypi.simple.v1+json"},
            )

    do_HEAD = do_GET

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if body and self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


index, storage = (ThreadingHTTPServer(("127.0.0.1", 0), Handler) for _ in range(2))
if (FOLDER / "identity.pem").exists():
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(FOLDER / "identity.pem")
    index.socket = context.wrap_socket(index.socket, server_side=True)
for server in index, storage:
    threading.Thread(target=server.serve_forever, daemon=True).start()
print(index.server_port, flush=True)
sys.stdin.read()
