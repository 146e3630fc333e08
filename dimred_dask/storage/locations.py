"""URLs of object storage, with the subset of the `pathlib.Path` interface that is used here."""

import os
import posixpath
import re
from base64 import b64encode
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any, Self
from urllib.parse import quote, unquote

from ..errors import InputError
from .object_storage import Bucket, StorageOptions

_SCHEMES = {scheme: scheme for scheme in ("s3", "gs", "az", "abfs", "abfss", "http", "https")}
_SCHEMES |= {"s3a": "s3", "gcs": "gs"}
_URL_PATH_CHARACTERS = "/%:@!$&'()*+,;="  # These are sent as typed, and others are encoded.
# A Path collapses "://" to ":/".
_SCHEME_PREFIX = re.compile(rf"([a-z][a-z0-9+]+)://|({'|'.join(_SCHEMES)}):/", re.IGNORECASE)
# A secret key can contain slashes. Digits between a colon and a slash are a port.
_LOGIN = re.compile(r"[^/?]*@|[^/?:\[]*:(?!\d+(?:[/?]|$))[^@]*@")
_LAST_SEGMENT = re.compile(r"(?:^|(?<=/)|(?<=%2F))(?:(?!%2F)[^/])*$", re.IGNORECASE)


@dataclass(frozen=True, repr=False)
class Url:
    """An object or a key prefix in a bucket. Its string form never contains credentials.

    On a web server, `key` keeps its percent-encoding, because %2F and / are different paths.
    """

    bucket: Bucket
    key: str

    def __str__(self) -> str:
        return f"{self.bucket}/{self.key}".rstrip("/")

    def __repr__(self) -> str:
        return f"Url({str(self)!r})"

    def __truediv__(self, name: str) -> Self:
        name = quote(name) if self.bucket.is_http else name
        return replace(self, key=posixpath.normpath(f"/{self.key}/{name}").strip("/"))

    @property
    def parts(self) -> tuple[str, ...]:
        path = unquote(self.key) if self.bucket.is_http else self.key
        return self.bucket.name, *PurePosixPath(path).parts

    @property
    def parent(self) -> Self:
        return self / ".."

    @property
    def name(self) -> str:
        return self.parts[-1]

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    def with_name(self, name: str) -> Self:
        if self.bucket.is_http:
            return replace(self, key=_LAST_SEGMENT.sub(quote(name), self.key, count=1))
        return self.parent / name

    def with_stem(self, stem: str) -> Self:
        return self.with_name(stem + self.suffix)

    def with_suffix(self, suffix: str) -> Self:
        return self.with_name(self.stem + suffix)

    def resolve(self) -> Self:
        return self

    absolute = resolve

    def is_relative_to(self, other: object) -> bool:
        return isinstance(other, Url) and f"{self}/".startswith(f"{other}/")

    def send_request[Response](self, send: Callable[[Any], Response]) -> Response | None:
        """Return `send(client)` for the bucket's client, or None if the object is absent."""
        return self.bucket.send_request(self, send)

    def fetch_size_and_etag(self) -> tuple[object, ...] | None:
        """Return the object's size and ETag (or modification time), or None if it is absent."""
        metadata = self.fetch_metadata()
        return _get_size_and_etag(metadata) if metadata else None

    def fetch_metadata(self) -> Any:
        """Return the object's metadata, with the keys of obstore, or None if it is absent."""
        if self.bucket.is_http:  # Some servers answer HEAD and GET differently.
            return self.send_request(lambda client: client.get_metadata(self.key))
        return self.send_request(lambda client: client.head(self.key)) if self.key else None

    def is_file(self) -> bool:
        return self.fetch_size_and_etag() is not None

    def exists(self) -> bool:
        """Return whether this is an object or a prefix. A web server cannot list a prefix."""
        return self.is_file() or bool(self.iterdir())

    def iterdir(self) -> list[Self]:
        """Return the objects and prefixes one level below, or [] for HTTP, which cannot list."""
        if self.bucket.is_http:
            return []
        response = self.send_request(lambda client: client.list_with_delimiter(self.key)) or {}
        object_keys = (metadata["path"] for metadata in response.get("objects", ()))
        keys = {*response.get("common_prefixes", ()), *object_keys}
        return [replace(self, key=key) for key in sorted(keys - {self.key})]

    def list_objects(self) -> dict[str, tuple[object, ...]]:
        """Return the size and ETag of every object below this prefix, keyed by relative path."""
        if self.bucket.is_http:
            return {}
        objects = self.send_request(lambda client: client.list(self.key).collect()) or ()
        prefix_length = len(f"{self.key}/") if self.key else 0
        # Some tools mark a directory with an empty object. No file of a store is empty.
        return {
            metadata["path"][prefix_length:]: _get_size_and_etag(metadata)
            for metadata in objects
            if metadata["size"]
        }

    def write(self, content: bytes | Path) -> None:
        """Upload `content`, which is bytes or the path of a local file, atomically."""
        self._send_write_request(lambda client: client.put(self.key, content))

    def copy_to(self, target: Url) -> None:
        """Copy this object to `target` in the same bucket, on the server."""
        self._send_write_request(lambda client: client.copy(self.key, target.key))

    def delete(self) -> None:
        self.send_request(lambda client: client.delete(self.key))

    def _send_write_request(self, send: Callable[[Any], object]) -> None:
        # The list distinguishes a successful `send` that returns None from an absent object.
        if self.bucket.send_request(self, lambda client: [send(client)], is_write=True) is None:
            raise InputError(
                f"{self} or its bucket no longer exists. Check for another run that writes there."
            )


Location = Path | Url
LocationLike = str | os.PathLike[str] | Url


def _get_size_and_etag(metadata: Any) -> tuple[object, ...]:
    return metadata["size"], metadata["e_tag"] or str(metadata["last_modified"])


def parse_location(path: LocationLike, storage_options: StorageOptions | None = None) -> Location:
    """Parse a path or URL. Credentials in a URL become options of its bucket."""
    if isinstance(path, Url):
        url = path
    else:
        text = os.fspath(path)
        scheme_match = _SCHEME_PREFIX.match(text)
        if not scheme_match:
            return Path(path).expanduser()
        scheme = (scheme_match[1] or scheme_match[2]).lower()
        url = _parse_url(scheme, text[scheme_match.end() :])
    return replace(url, bucket=url.bucket.with_defaults(storage_options))


def _parse_url(scheme: str, remainder: str) -> Url:
    if scheme not in _SCHEMES:
        raise InputError(
            f"{scheme}:// is not supported. Use a local path, s3://, gs://, az:// or https://."
        )
    scheme = _SCHEMES[scheme]
    is_http = scheme.startswith("http")
    is_azure = scheme.startswith("a")
    options: dict[str, str] = {}
    login = _LOGIN.match(remainder)
    # On Azure, a name without a colon before "@" is the container, not a login.
    if login and (":" in login[0] or not is_azure):
        user, _, password = map(unquote, login[0][:-1].partition(":"))
        remainder = remainder[login.end() :]
        if is_http:
            options["authorization"] = f"Basic {b64encode(f'{user}:{password}'.encode()).decode()}"
        elif is_azure:
            options |= {"account_name": user, "account_key": password}
        else:
            options |= {"access_key_id": user, "secret_access_key": password}
    remainder, _, query = remainder.partition("?")
    bucket_name, _, key = remainder.partition("/")
    if not re.fullmatch(r"[\w.@\[\]:-]+" if is_http else r"[\w.@-]+", bucket_name, re.ASCII):
        raise InputError(f"A URL should start with {scheme}:// and the name of a bucket or a host.")
    if query and not (is_http or is_azure):
        raise InputError(
            f"{scheme}://{remainder} cannot have a query string. Use https:// for a signed URL."
        )
    if query:
        options["query" if is_http else "sas_key"] = query
    bucket = Bucket.from_options(scheme, bucket_name, options)
    if is_http:
        return Url(bucket, quote(key.partition("#")[0].strip("/"), safe=_URL_PATH_CHARACTERS))
    return Url(bucket, "") / key


def require_local_path(path: LocationLike, description: str = "A stream") -> Path:
    """Return `path` as a `Path`. For a URL, raise `InputError` that starts with `description`."""
    location = parse_location(path)
    if isinstance(location, Url):
        raise InputError(
            f"{description} must be on a file system, and {location} is a URL. Use a local path."
        )
    return location
