"""Secret options stay in the memory of a process. Pickles hold only a random reference to them."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Self
from uuid import uuid4

import cloudpickle

OptionItems = tuple[tuple[str, str], ...]

_options_by_token: dict[str, OptionItems] = {}


@dataclass(frozen=True)
class CredentialReference:
    """A token for secret options, valid in its own process and in those that received them."""

    token: str

    @classmethod
    def register_options(cls, secret_options: OptionItems) -> Self:
        """Store `secret_options` in this process, and return a reference to them."""
        for token, registered_options in list(_options_by_token.items()):
            if registered_options == secret_options:
                return cls(token)
        # A digest of the options would let the holder of a pickle test guesses of a password.
        token = uuid4().hex
        _options_by_token[token] = secret_options
        return cls(token)

    def get_options(self) -> OptionItems | None:
        """Return the secret options, or None in a process that has not received them."""
        return _options_by_token.get(self.token)


def find_credentials(value: Any) -> dict[str, OptionItems]:
    """Return the secret options that a pickle of `value` refers to, keyed by token."""
    credentials: dict[str, OptionItems] = {}

    class ReferenceFinder(cloudpickle.Pickler):
        def reducer_override(self, item: Any) -> Any:
            if isinstance(item, CredentialReference) and item.token in _options_by_token:
                credentials[item.token] = _options_by_token[item.token]
            return super().reducer_override(item)

    if _options_by_token:
        # Neither the pickle nor its out-of-band buffers are kept, so no array is copied.
        null_file = SimpleNamespace(write=lambda _: None)
        ReferenceFinder(null_file, protocol=5, buffer_callback=lambda _: None).dump(value)
    return credentials


def add_credentials(credentials: Mapping[str, OptionItems]) -> None:
    """Make the result of another process's `find_credentials` available in this process."""
    _options_by_token.update(credentials)
