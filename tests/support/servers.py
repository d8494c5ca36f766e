"""A web server on loopback that fails when it is told to."""

import logging
import re
import threading
import uuid
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from werkzeug.serving import make_server


@contextmanager
def serving_app(app):
    """The URL of a Flask app on loopback."""
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, app, threaded=True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.server_port}"
    finally:
        server.shutdown()


@contextmanager
def serving(files, fault=lambda number, request: None, ranges=True):
    """`files` maps paths to bytes. `fault` may answer a request, counted from 1, with a status, "cut" or "close".

    `/signed/PATH` redirects to PATH with a new signature each time.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests.append(self.path)
            path, trouble = self.path.partition("?")[0], fault(len(server.requests), self)
            if path.startswith("/signed/"):
                return self.answer(302, Location=f"{path.removeprefix('/signed')}?Signature=made-up-{uuid.uuid4().hex}")
            if isinstance(trouble, int):
                return self.answer(trouble)
            if path not in files:
                return self.answer(404, **{"X-Error-Code": "EntryNotFound"})  # As the hub says it.
            content, headers = (files[path], {}) if isinstance(files[path], bytes) else files[path]
            wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")) if ranges else None
            content = content[int(wanted[1]) : int(wanted[2]) + 1] if wanted else content
            headers = headers if ranges else headers | {"Accept-Ranges": "none"}
            sends_length = trouble != "close" or self.command == "HEAD"
            self.answer(206 if wanted else 200, len(content) if sends_length else None, **headers)
            if self.command == "GET":
                self.wfile.write(content[: len(content) // 2] if trouble else content)
            return None

        do_HEAD = do_GET

        def answer(self, status, length=0, **headers):
            self.send_response(status)
            for name, value in (headers | ({} if length is None else {"Content-Length": length})).items():
                self.send_header(name, str(value))
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}"
        server.handle_error = lambda *_: None  # A client may hang up.
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
