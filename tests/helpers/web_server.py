"""A web server on loopback that serves a directory, with the behaviors of real servers."""

import logging
import threading
from urllib.parse import unquote

from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response


class WebServer:
    """Serves the files below `directory`, and lists none.

    Parameters
    ----------
    is_chunked : bool
        Whether to send each body without a length or a validator, and to ignore ranges.
    absent_status : int
        The status for a path that is not a file.
    intercept : callable
        Called with each request. It returns a response, or None to serve the file.

    Attributes
    ----------
    requests : list of str
        The received requests, as "METHOD target" with the original percent-encoding.
    """

    def __init__(self, directory, is_chunked=False, absent_status=404, intercept=lambda _: None):
        logging.getLogger("werkzeug").setLevel(logging.CRITICAL)
        self._directory = directory
        self._is_chunked = is_chunked
        self._absent_status = absent_status
        self._intercept = intercept
        self._server = make_server("127.0.0.1", 0, Request.application(self._respond), True)
        self.requests = []
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()

    def _respond(self, request):
        target = request.environ["RAW_URI"]
        self.requests.append(f"{request.method} {target}")
        response = self._intercept(request)
        if response is not None:
            return response
        path = self._directory / unquote(target.partition("?")[0]).lstrip("/")
        if not path.is_file():
            return Response(status=self._absent_status)
        content = path.read_bytes()
        body = iter([content]) if self._is_chunked else content
        response = Response(body, content_type="application/octet-stream")
        if self._is_chunked:
            return response
        response.add_etag()
        return response.make_conditional(request, accept_ranges=True, complete_length=len(content))
