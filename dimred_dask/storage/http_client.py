"""A read-only client for web servers, with the subset of obstore's interface that is used here.

obstore's client is unsuitable: it rejects a response that has no Content-Length, fails if a server
ignores a range request, and changes the percent-encoding of a path.
"""

import logging
import re
import ssl
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any
from urllib.parse import unquote
from urllib.request import getproxies, proxy_bypass

import urllib3

from ..errors import InputError
from ..redaction import REDACTED, redact_secrets

_BUFFER_BYTES = 1 << 20
_MAX_CONNECTIONS = 32
_ABSENT_STATUSES = 404, 410
_SECONDS_PER_UNIT = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
_DURATION_TERM = re.compile(r"(\d+(?:\.\d+)?) ?(ms|s|m|h)[a-z]* ?")
_RETRY = urllib3.Retry(
    total=None,
    connect=2,
    read=2,
    status=5,
    other=0,
    redirect=10,
    status_forcelist=(429, 500, 502, 503, 504),
    backoff_factor=0.1,
    backoff_max=2,
    raise_on_status=False,
    respect_retry_after_header=False,
)
_URL_QUERY = re.compile(r"\?\S+")
_URLLIB3_LOGGERS = "connection", "connectionpool", "poolmanager", "util.retry"
_is_sending_request = ContextVar("is_sending_request", default=False)


def _redact_log_record(record: logging.LogRecord) -> logging.LogRecord:
    """Mask the secrets in a record of urllib3 that was logged for a request of `HttpClient`.

    urllib3 logs the URL of each retry and redirect, and its query can be a signature or a token.
    """
    if not _is_sending_request.get():
        return record
    message = _URL_QUERY.sub(f"?{REDACTED}", redact_secrets(record.getMessage()))
    return logging.makeLogRecord(vars(record) | {"msg": message, "args": ()})


for _logger_name in _URLLIB3_LOGGERS:
    logging.getLogger(f"urllib3.{_logger_name}").addFilter(_redact_log_record)


class HttpStatusError(Exception):
    """A response with an error status other than "not found"."""

    def __init__(self, status: int) -> None:
        super().__init__(status)
        self.status = status


class HttpResponse:
    """A response whose body has not been read. `byte_range` selects a part of that body."""

    def __init__(self, response: Any, byte_range: tuple[int, int | None] = (0, None)) -> None:
        self._response = response
        self._byte_range = byte_range

    @property
    def meta(self) -> dict[str, Any]:
        """The size, validators and content type. A header that the server omitted is None."""
        headers = self._response.headers
        size = headers.get("Content-Length", "")
        return {
            "size": int(size) if size.isdecimal() else None,
            "e_tag": headers.get("ETag"),
            "last_modified": headers.get("Last-Modified"),
            "content_type": headers.get("Content-Type"),
        }

    def stream(self) -> Iterator[bytes]:
        """Yield the body in pieces. A truncated body raises a urllib3 error."""
        start, stop = self._byte_range
        offset = 0
        try:
            for piece in self._response.stream(_BUFFER_BYTES):
                if stop is not None and offset >= stop:
                    break
                yield piece[max(start - offset, 0) : None if stop is None else stop - offset]
                offset += len(piece)
        finally:
            self.close()

    def bytes(self) -> Any:
        """Return the body."""
        return b"".join(self.stream())

    def close(self) -> None:
        """Discard the rest of the body. The connection is reused if there is none."""
        self._response.close()
        self._response.release_conn()


class HttpClient:
    """The server at `address`. The `options` have the names of obstore's client options."""

    def __init__(self, address: str, options: Mapping[str, str]) -> None:
        self._address = address
        self._query = f"?{options['query']}" if "query" in options else ""
        self._headers = {"Accept-Encoding": "identity", "User-Agent": "dimred-dask"}
        if "authorization" in options:  # urllib3 drops it in a redirect to another host.
            self._headers["Authorization"] = options["authorization"]
        self._pool = _create_pool(address, options)

    def get(self, key: str, options: Mapping[str, Any] | None = None) -> HttpResponse:
        """Request `key`. The option "range" is (start, stop) or {"offset": start}, in bytes."""
        byte_range = (options or {}).get("range")
        if byte_range is None:
            return HttpResponse(self._send_request("GET", key))
        start, stop = (byte_range["offset"], None) if "offset" in byte_range else byte_range
        last = "" if stop is None else stop - 1
        response = self._send_request("GET", key, Range=f"bytes={start}-{last}")
        is_partial = response.status == 206
        return HttpResponse(response) if is_partial else HttpResponse(response, (start, stop))

    def head(self, key: str) -> dict[str, Any]:
        """Return the metadata of `key`, from a GET request if the server does not answer HEAD."""
        try:
            response = self._send_request("HEAD", key)
            response.drain_conn()
        except HttpStatusError:  # A signed URL is valid for only one method.
            return self.get_metadata(key)
        return HttpResponse(response).meta

    def get_metadata(self, key: str) -> dict[str, Any]:
        """Return the metadata of `key` from a GET request, whose body is left unread."""
        response = self.get(key)
        response.close()
        return response.meta

    def _send_request(self, method: str, key: str, **headers: str) -> Any:
        url = f"{self._address}/{key}{self._query}"
        with _is_sending_request.set(True):
            response = self._pool.request(
                method, url, headers=self._headers | headers, retries=_RETRY, preload_content=False
            )
        if response.status < 300:
            return response
        response.drain_conn()
        if response.status in _ABSENT_STATUSES:
            raise FileNotFoundError
        raise HttpStatusError(response.status)


def _parse_duration(name: str, text: str) -> float:
    """Return the seconds in a duration such as "60s" or "1m 30s"."""
    if not text or _DURATION_TERM.sub("", text):
        raise InputError(f"The storage option {name} must be a duration, such as 60s.")
    return sum(float(size) * _SECONDS_PER_UNIT[unit] for size, unit in _DURATION_TERM.findall(text))


def _create_pool(address: str, options: Mapping[str, str]) -> Any:
    """Return a connection pool, which uses the proxy of `options` or of the environment."""
    connect_timeout, read_timeout = (
        _parse_duration(name, options[name]) for name in ("connect_timeout", "read_timeout")
    )
    arguments: dict[str, Any] = {
        "maxsize": _MAX_CONNECTIONS,
        "timeout": urllib3.Timeout(connect=connect_timeout, read=read_timeout),
    }
    if "root_certificate" in options:
        arguments["ssl_context"] = ssl.create_default_context()
        arguments["ssl_context"].load_verify_locations(cadata=options["root_certificate"])
    scheme, _, host = address.partition("://")
    proxies = {} if proxy_bypass(host) else getproxies()
    proxy_url = options.get("proxy_url") or proxies.get(scheme) or proxies.get("all")
    if not proxy_url:
        return urllib3.PoolManager(**arguments)
    proxy_url = proxy_url if "://" in proxy_url else f"http://{proxy_url}"
    login = urllib3.util.parse_url(proxy_url).auth
    proxy_headers = urllib3.make_headers(proxy_basic_auth=unquote(login) if login else None)
    return urllib3.ProxyManager(proxy_url, proxy_headers=proxy_headers, **arguments)
