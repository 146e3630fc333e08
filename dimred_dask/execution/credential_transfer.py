"""Sending explicit storage credentials to the workers of a cluster."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from ipaddress import ip_address
from typing import Any
from urllib.parse import urlsplit
from uuid import uuid4

from distributed import WorkerPlugin

from ..errors import InputError
from ..storage.credentials import OptionItems, add_credentials

_PRIVATE_PROTOCOLS = "tls", "wss", "inproc"  # Encrypted, or within one process.


class CredentialPlugin(WorkerPlugin):
    """A worker plugin that registers storage credentials in each worker process."""

    def __init__(self, credentials: Mapping[str, OptionItems]) -> None:
        # Unique, so that a job unregisters only its own plugin.
        self.name = f"dimred-credentials-{uuid4().hex}"
        self._credentials = credentials

    def setup(self, worker: Any) -> None:
        add_credentials(self._credentials)


def check_encrypted(addresses: Iterable[str]) -> None:
    """Raise `InputError` unless each Dask address is encrypted or on the loopback interface."""
    for address in addresses:
        if not _is_private(address):
            raise InputError(
                f"The credentials in storage_options or in a URL would be sent unencrypted to "
                f"{address}. Set them in the environment of the client and of each worker "
                "instead; or connect with TLS (scheduler.tls); or, on a trusted network, set "
                "scheduler.allow_unencrypted_credentials, as in "
                'scheduler={"address": ADDRESS, "allow_unencrypted_credentials": True}.'
            )


def _is_private(address: str) -> bool:
    url = urlsplit(address)
    with suppress(ValueError):  # Raised for a host name that is not an IP address.
        if ip_address(url.hostname or "").is_loopback:
            return True
    return url.scheme in _PRIVATE_PROTOCOLS or url.hostname == "localhost"
