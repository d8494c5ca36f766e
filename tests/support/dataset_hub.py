"""A stand-in on loopback for the part of the Hugging Face Hub that serves one dataset."""

import hashlib
from contextlib import contextmanager
from types import SimpleNamespace

from flask import Flask, request, send_file
from servers import serving_app

NAME, COMMIT = "someone/crawl", "c" * 40


@contextmanager
def serving_dataset(folder):
    """`fetched` lists the files of which any bytes were sent."""
    app, hub = Flask(__name__), SimpleNamespace(fetched=[])

    def entry(path):
        name = str(path.relative_to(folder))
        kind = {"type": "directory"} if path.is_dir() else {"type": "file", "size": path.stat().st_size}
        return {"path": name, "oid": hashlib.sha1(name.encode()).hexdigest(), **kind}

    def missing():
        return {"error": "Entry not found"}, 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT}

    @app.get(f"/api/datasets/{NAME}")
    @app.get(f"/api/datasets/{NAME}/revision/<revision>")
    def info(revision="main"):
        files = [{"rfilename": entry(path)["path"]} for path in folder.rglob("*") if path.is_file()]
        return {"id": NAME, "sha": COMMIT, "siblings": files}

    @app.get(f"/api/datasets/{NAME}/tree/<revision>")
    @app.get(f"/api/datasets/{NAME}/tree/<revision>/<path:name>")
    def tree(revision, name=""):
        pattern = "**/*" if request.args.get("recursive", "").lower() == "true" else "*"
        return list(map(entry, sorted((folder / name).glob(pattern)))) if (folder / name).is_dir() else missing()

    @app.post(f"/api/datasets/{NAME}/paths-info/<revision>")
    def paths_info(revision):
        names = request.form.getlist("paths") or request.get_json()["paths"]
        return [entry(folder / name) for name in names if (folder / name).exists()]

    @app.get(f"/datasets/{NAME}/resolve/<revision>/<path:name>")
    def resolve(revision, name):
        if not (folder / name).is_file():
            return missing()
        hub.fetched += [name] * (request.method == "GET")
        response = send_file(folder / name, "application/octet-stream", conditional=True)
        response.headers["X-Repo-Commit"] = COMMIT
        return response

    with serving_app(app) as hub.url:
        yield hub
