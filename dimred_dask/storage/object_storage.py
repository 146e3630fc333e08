"""Clients, retries and error messages for requests to object storage."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from functools import lru_cache
from typing import Any, Self

from ..errors import DimredError, InputError, import_optional
from ..redaction import SECRET_OPTION_NAME
from .credentials import CredentialReference, OptionItems

StorageOptions = Mapping[str, Any]

_ENVIRONMENT_PREFIXES = "AWS_", "GOOGLE_", "AZURE_"
_CREDENTIAL_VARIABLES = {
    "s3": r"AWS_(SECRET_ACCESS_KEY|WEB_IDENTITY_TOKEN_FILE|CONTAINER_CREDENTIALS_\w+)",
    "gs": r"GOOGLE_(SERVICE_ACCOUNT\w*|APPLICATION_CREDENTIALS)",
    **dict.fromkeys(("az", "abfs", "abfss"), r"AZURE_\w*(KEY|TOKEN|SECRET)\w*"),
}
_ENDPOINT_VARIABLES = {
    "s3": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
    "az": ("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT"),
}
# From the names of s3fs and boto3, which pandas and xarray use, to those of obstore.
_OPTION_ALIASES = {
    "key": "access_key_id",
    "secret": "secret_access_key",
    "anon": "skip_signature",
    "region_name": "region",
    "endpoint_url": "endpoint",
}
# A large transfer can take hours, so the read timeout is what detects a dead server.
_TIMEOUTS = {"connect_timeout": "3s", "read_timeout": "8s", "timeout": "24h"}
_UPLOAD_TIMEOUTS = {"read_timeout": "5m"}  # A server responds only when an upload is complete.
_CLIENT_OPTION_NAMES = *_TIMEOUTS, "allow_http", "proxy_url", "root_certificate"
_MAX_ATTEMPTS = 2  # Each includes obstore's own retries.
_CONNECTION_FAILURE = "could not be reached or closed the connection"
_MISSING_BUCKET = re.compile("NoSuchBucket|ContainerNotFound")
_RETRY_CONFIG = {
    "max_retries": 5,
    "retry_timeout": timedelta(seconds=3),
    "backoff": {
        "init_backoff": timedelta(seconds=0.1),
        "max_backoff": timedelta(seconds=2),
        "base": 2,
    },
}


@dataclass(frozen=True)
class Bucket:
    """A bucket or an HTTP server. It holds no connection or secret, so it can be pickled."""

    scheme: str
    name: str
    public_options: OptionItems = field(default=(), repr=False, compare=False)
    credentials: CredentialReference | None = field(default=None, repr=False, compare=False)

    @classmethod
    def from_options(cls, scheme: str, name: str, options: Mapping[str, str]) -> Self:
        """Create a bucket, and replace its secret `options` with a `CredentialReference`."""
        public_options = tuple(item for item in options.items() if not _is_secret(*item))
        secret_options = tuple(item for item in options.items() if _is_secret(*item))
        if not secret_options:
            return cls(scheme, name, public_options)
        return cls(
            scheme, name, public_options, CredentialReference.register_options(secret_options)
        )

    @property
    def options(self) -> OptionItems:
        """All options. A process that lacks the secret ones must have them in its environment."""
        secret_options = self.credentials.get_options() if self.credentials else ()
        if secret_options is not None:
            return self.public_options + secret_options
        variable_pattern = _CREDENTIAL_VARIABLES.get(self.scheme)
        if variable_pattern and any(re.fullmatch(variable_pattern, name) for name in os.environ):
            return self.public_options
        raise InputError(
            f"{self} was opened with explicit credentials in another process, and a pickle omits "
            "them. Set them in this process's environment, or open the URL again here."
        )

    def __str__(self) -> str:
        return f"{self.scheme}://{self.name}"

    @property
    def is_http(self) -> bool:
        return self.scheme.startswith("http")

    def with_defaults(self, storage_options: StorageOptions | None) -> Bucket:
        """Return a copy with `storage_options` added. The existing options take precedence."""
        defaults = normalize_storage_options(storage_options)
        if not defaults:
            return self
        return self.from_options(self.scheme, self.name, defaults | dict(self.options))

    def send_request[Response](
        self, url: object, send: Callable[[Any], Response], is_write: bool = False
    ) -> Response | None:
        """Return `send(client)` for the bucket's client, or None if and only if `url` is absent."""
        if self.is_http:
            return self._send_http_request(url, send)
        exceptions = import_optional("obstore.exceptions", "cloud", url)
        environment = tuple(
            (name, os.environ[name])
            for name in os.environ
            if name.startswith(_ENVIRONMENT_PREFIXES)
        )
        client = _get_client(self, self.options, is_write, environment, os.getpid())
        # obstore does not retry a failure after its retry timeout, or in the body of a listing.
        for _ in range(_MAX_ATTEMPTS):
            try:
                return send(client)
            except (exceptions.BaseError, FileNotFoundError) as error:
                error_text = str(error)
                # A missing bucket and a missing object have the same exception type.
                if isinstance(error, FileNotFoundError) and not _MISSING_BUCKET.search(error_text):
                    return None
                is_denied = isinstance(
                    error, exceptions.PermissionDeniedError | exceptions.UnauthenticatedError
                )
        # Outside the handler, so that the original error, which can hold secrets, is not chained.
        raise self._create_error(url, error_text, is_denied)

    def _send_http_request[Response](
        self, url: object, send: Callable[[Any], Response]
    ) -> Response | None:
        exceptions = import_optional("urllib3.exceptions", "cloud", url)
        from .http_client import HttpStatusError

        client = _get_http_client(self, self.options, os.getpid())
        for _ in range(_MAX_ATTEMPTS):
            status = None
            try:
                return send(client)
            except FileNotFoundError:
                return None
            except HttpStatusError as error:
                status = error.status
                break
            except exceptions.MaxRetryError as error:
                cause = _CONNECTION_FAILURE
                if isinstance(error.reason, exceptions.SSLError):
                    cause = "failed the TLS handshake or the verification of its certificate"
                break
            except exceptions.HTTPError:  # urllib3 does not retry a failure in the body.
                cause = _CONNECTION_FAILURE
        # Outside the handler, so that the original error, which can hold secrets, is not chained.
        if status in (401, 403):
            raise InputError(
                f"{url}: access was refused ({status}). Check the URL's login or signature."
            )
        if status and status < 500 and status != 429:
            raise InputError(f"{url}: the server returned {status}. Check the URL.")
        cause = f"returned {status}" if status else cause
        raise DimredError(f"{url}: the server {cause}, and retries failed. Check the network.")

    def _create_error(self, url: object, error_text: str, is_denied: bool) -> DimredError:
        """Translate obstore's `error_text`, which can contain keys and signatures.

        obstore reports most failures as `GenericError`, with the HTTP status only in the text.
        """
        status_match = re.search(r"status code: (\d{3})", error_text)
        code_match = re.search(r"<Code>(\w+)</Code>", error_text)
        status = " ".join(match[1] for match in (status_match, code_match) if match)
        server = re.sub(r"(?<=//).*@|\?.*", "", self.endpoint)
        at_server = f" at {server}" if server else ""
        if "404" in status:
            return InputError(
                f"{url}: the bucket {self.name} does not exist{at_server}. Check the URL."
            )
        if is_denied or re.search("40[13]|Token", status):
            return InputError(
                f"{url}: access was refused{at_server} ({status or 403}). Check the credentials, "
                "in the environment or in storage_options, and their permissions."
            )
        # Without credentials, obstore falls back to the provider's instance metadata service.
        if re.search(r"169\.254\.|token request|metadata\.google", error_text):
            return InputError(
                f"{url}: no credentials were found. Set them in the environment or in "
                "storage_options; or, for public data, set skip_signature."
            )
        if "redirect" in error_text.lower():
            return InputError(f"{url}: the bucket is in another region. Set AWS_REGION.")
        cause = f"returned {status}" if status else _CONNECTION_FAILURE
        return DimredError(
            f"{url}: the server{at_server} {cause}, and retries failed. Check the endpoint, the "
            "region and the network."
        )

    @property
    def endpoint(self) -> str:
        """The URL of a custom endpoint, or an empty string for the provider's default."""
        from_environment = (
            os.environ.get(name) for name in _ENDPOINT_VARIABLES.get(self.scheme, ())
        )
        from_options = None if self.is_http else dict(self.options).get("endpoint")
        return from_options or next(filter(None, from_environment), "")


def _is_secret(name: str, value: str) -> bool:
    # An endpoint URL can contain a login or a query.
    has_login_or_query = "@" in value or "?" in value
    return has_login_or_query or SECRET_OPTION_NAME.search(name) is not None


def normalize_storage_options(storage_options: StorageOptions | None) -> dict[str, str]:
    """Return `storage_options` as strings under obstore's names. Errors never quote a value."""
    if not isinstance(storage_options, Mapping | None):
        raise InputError("storage_options must be a mapping, such as {endpoint: URL}.")
    options: dict[str, str] = {}
    for key, value in (storage_options or {}).items():
        if key == "client_kwargs":
            options |= normalize_storage_options(value)
        elif value is not None:
            name = str(key).lower().removeprefix("aws_")
            text = str(value).lower() if isinstance(value, bool) else str(value).strip()
            options[_OPTION_ALIASES.get(name, name)] = text
    return options


@lru_cache(maxsize=16)
def _get_http_client(bucket: Bucket, options: OptionItems, _process_id: int) -> Any:
    """Return a client for a web server, cached so that its connections are reused."""
    from .http_client import HttpClient

    try:
        return HttpClient(str(bucket), _TIMEOUTS | dict(options))
    except InputError:
        raise
    except ValueError, OSError:  # The message can quote the login of a proxy.
        pass
    raise InputError(
        f"{bucket}: proxy_url or root_certificate is malformed. Check storage_options."
    )


@lru_cache(maxsize=16)
def _get_client(bucket: Bucket, options: OptionItems, is_write: bool, *_cache_key: object) -> Any:
    """Return an obstore client, cached so that its connections are reused.

    `_cache_key` holds the environment and the process ID: a change of either needs a new client.
    """
    import obstore.store

    config: Any = dict(options)
    address = bucket.endpoint
    if address and not re.match(r"https?://[!-~]+$", address):
        raise InputError(f"{bucket}: the endpoint should be a URL that starts with https://.")
    # obstore would follow this variable, and send the credentials to another server.
    if bucket.scheme == "s3" and os.environ.get("AWS_ENDPOINT_URL_S3", address) != address:
        raise InputError(
            f"{bucket}: AWS_ENDPOINT_URL_S3 differs from the endpoint option. Unset it."
        )
    client_options: Any = (
        _TIMEOUTS
        | (_UPLOAD_TIMEOUTS if is_write else {})
        | {"allow_http": address.startswith("http:")}
    )
    client_options |= {key: config.pop(key) for key in _CLIENT_OPTION_NAMES if key in config}
    store_arguments: Any = {"client_options": client_options, "retry_config": _RETRY_CONFIG}
    try:
        return obstore.store.from_url(str(bucket), config=config, **store_arguments)
    except (obstore.exceptions.BaseError, ValueError, TypeError) as error:
        unknown_option = re.search(r"key: '(\w+)' is not valid", str(error))
    cause = (
        f"has no option {unknown_option[1]}"
        if unknown_option
        else "has a missing or malformed option"
    )
    raise InputError(
        f"{bucket}: the storage client {cause}. Check storage_options and the environment."
    )
