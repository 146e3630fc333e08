"""An S3 server on loopback that checks the access key and supports fault injection."""

import logging
import os
import socket
import threading
from collections import Counter
from urllib.parse import quote

from moto.server import create_backend_app
from werkzeug.serving import make_server

ACCESS_KEY_ID = "AKIAMADEUPKEY"
SECRET_ACCESS_KEY = "made/up+secret"
BUCKET = "data"


def clear_aws_environment(monkeypatch):
    """Unset every AWS_* variable, and bypass any proxy for loopback."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")


class MockS3Server:
    """A moto server with one bucket, running in a background thread.

    Attributes
    ----------
    options : dict
        Storage options that connect to this server.
    request_counts : Counter
        How often each request, as "METHOD path query", has been received.
    fault_injector : callable
        Called with the request and its count. Returns None to serve the request, an HTTP status
        code to fail it, "drop" to close the connection, or "truncate" to send half of the body.
    """

    def __init__(self):
        logging.getLogger("werkzeug").setLevel(logging.CRITICAL)
        self._app = create_backend_app("s3")
        self._lock = threading.Lock()
        self._server = make_server("127.0.0.1", 0, self._handle_request, threaded=True)
        self.endpoint = f"http://127.0.0.1:{self._server.server_port}"
        self.options = {
            "endpoint": self.endpoint,
            "region": "us-east-1",
            "access_key_id": ACCESS_KEY_ID,
            "secret_access_key": SECRET_ACCESS_KEY,
        }
        self.reset()
        self._call_backend("PUT", "")
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()

    def reset(self):
        """Clear the request counts and disable fault injection."""
        self.request_counts = Counter()
        self.fault_injector = lambda request, count: None

    def set_environment(self, monkeypatch):
        """Set the AWS_* variables so that every s3:// URL resolves to this server."""
        clear_aws_environment(monkeypatch)
        for name, value in self.options.items():
            variable = "AWS_ENDPOINT_URL" if name == "endpoint" else f"AWS_{name.upper()}"
            monkeypatch.setenv(variable, value)

    def stop(self):
        self._server.shutdown()

    def _call_backend(self, method, key, content=None):
        """Send a request to moto in process, without counting it or injecting a fault."""
        with self._lock:
            return self._app.test_client().open(
                f"/{BUCKET}/{quote(key)}".rstrip("/"),
                method=method,
                data=content,
                headers={"x-amz-acl": "public-read", "Authorization": f"AWS {ACCESS_KEY_ID}:x"},
            )

    def upload(self, path, key):
        """Copy the file or directory `path` to `key` in the bucket, and return its URL."""
        for file in [path, *path.rglob("*")]:
            if file.is_file():
                key_suffix = str(file).removeprefix(str(path))
                self._call_backend("PUT", key + key_suffix, file.read_bytes())
        return f"s3://{BUCKET}/{key}"

    def _handle_request(self, environ, start_response):
        request = f"{environ['REQUEST_METHOD']} {environ['PATH_INFO']} {environ['QUERY_STRING']}"
        with self._lock:
            self.request_counts[request] += 1
            fault = self.fault_injector(request, self.request_counts[request])
        authorization = environ.get("HTTP_AUTHORIZATION", "")
        if ACCESS_KEY_ID not in authorization + environ["QUERY_STRING"]:
            # Like S3, echo the credentials of the request in the error body.
            start_response("403 Forbidden", [])
            return [f"<Error><Code>InvalidAccessKeyId</Code>{authorization}</Error>".encode()]
        if isinstance(fault, int):
            environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
            start_response(f"{fault} Failed", [("Content-Length", "0")])
            return []
        if fault == "drop":
            environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
            raise ConnectionResetError
        with self._lock:
            body = b"".join(self._app(environ, start_response))
        return [body[: len(body) // 2] if fault == "truncate" else body]
