"""A stand-in on loopback for the part of the Hugging Face Hub that a push talks to."""

import base64
import hashlib
import json
from contextlib import contextmanager
from types import SimpleNamespace

from flask import Flask, abort, request
from servers import serving_app

TOKEN = "made-up-token"
SIGNATURE = "made-up-signature"


@contextmanager
def serving_hub():
    """`repos[NAME]` has `private` and `branches`, which hold files by name. With `lfs`, weights go that way.

    `fault` sees each request first, and may return a status, or a status and headers, to answer with.
    """
    app, blobs, hub = Flask(__name__), {}, SimpleNamespace(repos={}, lfs=True, failures=0, fault=lambda request: None)

    def repo(org, name):
        return hub.repos.get(f"{org}/{name}") or abort(404)

    def branch(org, name, revision):
        return repo(org, name).branches[revision] if revision in repo(org, name).branches else abort(404)

    @app.before_request
    def check_token():
        if status := hub.fault(request):
            return {"error": "Made up"}, *(status if isinstance(status, tuple) else [status])
        if not request.path.startswith("/upload/") and request.headers.get("Authorization") != f"Bearer {TOKEN}":
            return {"error": "Invalid credentials"}, 401
        return None

    @app.post("/api/repos/create")
    def create():
        settings = request.get_json()
        name, private = f"{settings['organization']}/{settings['name']}", settings.get("visibility") == "private"
        if name in hub.repos:
            return {"error": "You already created this model repo", "url": f"{hub.url}/{name}"}, 409
        hub.repos[name] = SimpleNamespace(private=private or settings.get("private", False), branches={"main": {}})
        return {"url": f"{hub.url}/{name}"}

    @app.get("/api/models/<org>/<name>")
    @app.get("/api/models/<org>/<name>/revision/<revision>")
    def info(org, name, revision="main"):
        return {"id": f"{org}/{name}", "private": repo(org, name).private, "sha": "0" * 40}

    @app.post("/api/models/<org>/<name>/branch/<revision>")
    def create_branch(org, name, revision):
        if revision in (branches := repo(org, name).branches):
            return {"error": "Reference already exists"}, 409
        branches[revision] = dict(branch(org, name, (request.get_json(silent=True) or {}).get("startingPoint", "main")))
        return {}

    @app.delete("/api/models/<org>/<name>/branch/<revision>")
    def delete_branch(org, name, revision):
        del repo(org, name).branches[revision]
        return {}

    @app.get("/api/models/<org>/<name>/tree/<revision>")
    def tree(org, name, revision):
        return [{"type": "file", "path": path, "size": 1, "oid": "0"} for path in branch(org, name, revision)]

    @app.post("/api/validate-yaml")
    def validate():
        return {}

    @app.post("/api/models/<org>/<name>/preupload/<revision>")
    def preupload(org, name, revision):
        paths = [file["path"] for file in request.get_json()["files"]]
        modes = ["lfs" if hub.lfs and path.endswith(".safetensors") else "regular" for path in paths]
        return {
            "files": [
                {"path": path, "uploadMode": mode, "shouldIgnore": False}
                for path, mode in zip(paths, modes, strict=True)
            ]
        }

    @app.post("/<org>/<name>.git/info/lfs/objects/batch")
    def batch(org, name):
        upload = {"actions": {"upload": {"href": f"{hub.url}/upload/blob?X-Amz-Signature={SIGNATURE}"}}}
        return {"objects": [each | upload for each in request.get_json(force=True)["objects"]]}

    @app.put("/upload/blob")
    def upload():
        blobs[hashlib.sha256(request.get_data()).hexdigest()] = request.get_data()
        return {}

    @app.post("/api/models/<org>/<name>/commit/<revision>")
    def commit(org, name, revision):
        files, lines = branch(org, name, revision), list(map(json.loads, request.get_data().splitlines()))
        if hub.failures:
            hub.failures -= 1
            abort(503)
        for kind, value in ((line["key"], line["value"]) for line in lines):
            if kind == "deletedFile":
                del files[value["path"]]
            elif kind != "header":
                files[value["path"]] = base64.b64decode(value["content"]) if kind == "file" else blobs[value["oid"]]
        return {"commitUrl": f"{hub.url}/{org}/{name}/commit/{'1' * 40}", "commitOid": "1" * 40}

    with serving_app(app) as hub.url:
        yield hub
