"""moto's S3 server on loopback. It lists its requests, and fails when it is told to."""

import logging
import os
import threading
from typing import NamedTuple

import boto3
from moto.moto_server.werkzeug_app import create_backend_app
from werkzeug.serving import make_server


class Request(NamedTuple):
    method: str
    path: str
    range: str | None
    key_id: str
    """Ranks that are given different access keys can be told apart."""


class S3Server:
    def __init__(self):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._moto, self._server, self.port = create_backend_app("s3"), None, 0
        self.requests = []
        self.fault = lambda request: None
        """It sees each request first, and may block, or return a status, or a status and a body, to answer with."""
        self.start()
        os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{self.port}"
        self.client = boto3.client("s3")

    def start(self):
        self._server = self._server or make_server("127.0.0.1", self.port, self._answer, threaded=True)
        self.port = self._server.server_port
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        """Connections are refused until the next `start`, and the objects are kept."""
        self._server.shutdown()
        self._server.server_close()
        self._server = None

    def _answer(self, environ, start_response):
        key_id = environ.get("HTTP_AUTHORIZATION", "").partition("Credential=")[2].partition("/")[0]
        request = Request(environ["REQUEST_METHOD"], environ["PATH_INFO"], environ.get("HTTP_RANGE"), key_id)
        self.requests.append(request)
        if fault := self.fault(request):
            status, body = fault if isinstance(fault, tuple) else (fault, "")
            start_response(f"{status} Made up", [("Content-Length", str(len(body)))])
            return [] if request.method == "HEAD" else [body.encode()]
        return self._moto(environ, start_response)

    def names(self, url):
        """All that lies under the URL. This does not go through fsspec."""
        bucket, _, prefix = url.removeprefix("s3://").partition("/")
        listed = self.client.list_objects_v2(Bucket=bucket, Prefix=f"{prefix}/").get("Contents", [])
        return [entry["Key"].removeprefix(f"{prefix}/") for entry in listed]

    def objects(self, url):
        bucket, _, prefix = url.removeprefix("s3://").partition("/")
        get = self.client.get_object
        return {name: get(Bucket=bucket, Key=f"{prefix}/{name}")["Body"].read() for name in self.names(url)}

    def put(self, url, content):
        bucket, _, key = url.removeprefix("s3://").partition("/")
        self.client.put_object(Bucket=bucket, Key=key, Body=content)
