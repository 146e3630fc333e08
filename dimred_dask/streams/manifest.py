"""The manifest of a stream, which lists its batches and versions. Replacing it is a commit.

The fields of the dataclasses in this module are stored in `manifest.json`.
"""

import json
from dataclasses import dataclass, field, replace
from hashlib import sha256
from pathlib import Path
from typing import Any

from ..errors import CorruptionError, InputError, check_accessible
from ..readers.file_names import get_short_name
from ..storage.checksums import compute_checksum, replace_file
from ..storage.locations import Location, require_local_path
from ..storage.stream_layout import (
    BASELINES_DIRECTORY,
    BATCHES_DIRECTORY,
    MANIFEST_FILE,
    STATES_DIRECTORY,
    is_stream,
)
from ..stored_fields import decode_fields, encode_fields, stored_as

STREAM_FORMAT_VERSION = 2
# Version 2 only added optional keys. The next commit to a version 1 stream writes version 2.
_READABLE_FORMAT_VERSIONS = (1, STREAM_FORMAT_VERSION)
_NAME_DIGEST_LENGTH = 16


def check_stream(path: Path) -> None:
    """Raise `InputError` unless `path` is the directory of a stream."""
    check_accessible(path)
    if not is_stream(require_local_path(path)):
        cause = "is not a stream" if path.exists() else "does not exist"
        raise InputError(f"{path} {cause}. Create a stream with `dimred stream init`.")


def digest_name(name: str) -> str:
    """Return a digest of a file or batch name, which may be the identifier of a participant."""
    return sha256(name.encode(errors="surrogateescape")).hexdigest()[:_NAME_DIGEST_LENGTH]


def digest_file_name(path: Location) -> str:
    """Return the `digest_name` of the default batch name of the file at `path`."""
    return digest_name(get_short_name(path))


@dataclass(frozen=True)
class Batch:
    """The manifest entry of one stored batch of rows.

    Attributes
    ----------
    number
        The name of its directory. A committed number is never reused.
    name
        Its value in the annotation ``stream_batch``.
    sample_count
        The number of rows.
    dtype
        The dtype of the input, which determines the dtype of the scores.
    value_digest
        A digest of the values, independent of the file format and of the row and feature order.
    sample_digest
        A digest of the values with their sample names, or None if the input had no names.
    smallest_hashes
        The smallest row hashes in hexadecimal, which detect the batch inside a larger input.
    checksum
        The checksum of the directory's `checksums.json`.
    file_digests
        The `digest_file_name` of each input file. Format version 1 has none.
    """

    number: int
    name: str
    sample_count: int = field(metadata=stored_as("samples"))
    dtype: str
    value_digest: str = field(metadata=stored_as("values"))
    sample_digest: str | None = field(metadata=stored_as("names"))
    smallest_hashes: list[str] = field(metadata=stored_as("marks"))
    checksum: str = field(metadata=stored_as("seal"))
    file_digests: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Version:
    """The manifest entry of one commit.

    Attributes
    ----------
    number
        Never reused, even after a rollback, so that it identifies a model.
    action
        "init", "append", "refit" or "remove".
    time
        The time of the commit, in ISO 8601 format.
    batch_count
        The number of leading batches of the manifest that this version contains.
    frozen_batch_count
        The number of leading batches on which the frozen parameters of the recipe were fitted.
    checksum
        The checksum of the state directory's `checksums.json`.
    report
        The drift statistics and the warnings of the commit.
    baseline_checksum
        The checksum of the drift baseline that this version stored. None keeps the baseline of the
        previous version, and an empty string discards it.
    """

    number: int
    action: str
    time: str
    batch_count: int = field(metadata=stored_as("batches"))
    frozen_batch_count: int = field(metadata=stored_as("frozen_on"))
    checksum: str = field(metadata=stored_as("seal"))
    report: dict[str, Any]
    baseline_checksum: str | None = None


_ENTRY_TYPES: dict[str, type] = {"batches": Batch, "rolled_back": Batch, "versions": Version}


@dataclass(frozen=True)
class Manifest:
    """An immutable view of `manifest.json`.

    Attributes
    ----------
    path
        The stream directory. It is not stored.
    config
        The serialized fit options.
    layer
        The AnnData layer of the first input, which is the default for later inputs.
    genotypes
        Whether the rows are genotype calls.
    state
        The kind of running model, "exact" or "sketch". It is None before the first commit.
    batches
        The batches of the current version, in order of appending.
    versions
        The history, ending with the current version. A rollback or a removal drops entries.
    next_batch, next_version
        The numbers to assign next.
    rolled_back
        The batches that were rolled back. Their directories remain, unless a user deletes them.
    deleted_batches
        The numbers of the batch directories that removals have deleted or replaced.
    excluded_files
        The `digest_file_name` of the files that contain removed rows, which are appended only
        on an explicit request.
    features_checksum
        The checksum of the feature labels, which are stored separately once the batch that defined
        them is removed.
    """

    path: Path
    config: dict[str, Any]
    layer: str
    genotypes: bool
    state: str | None
    batches: tuple[Batch, ...] = ()
    versions: tuple[Version, ...] = ()
    next_batch: int = 1
    next_version: int = 1
    rolled_back: tuple[Batch, ...] = ()
    deleted_batches: list[int] = field(default_factory=list)
    excluded_files: list[str] = field(default_factory=list)
    features_checksum: str | None = None

    @staticmethod
    def exists(path: Path) -> bool:
        """Return whether the directory `path` contains a manifest."""
        return (path / MANIFEST_FILE).is_file()

    @classmethod
    def read(cls, path: Path) -> Manifest:
        """Read the manifest of the stream at `path`, and verify its checksum."""
        check_stream(path)
        file = path / MANIFEST_FILE
        try:
            content = file.read_bytes()
            document = json.loads(content)
            format_version = document["format_version"]
            if format_version not in _READABLE_FORMAT_VERSIONS:
                raise InputError(
                    f"{file} has format version {format_version}, and this release of dimred-dask "
                    f"reads versions up to {STREAM_FORMAT_VERSION}. Upgrade dimred-dask."
                )
            fields = document["stream"]
            if content != _encode_manifest(fields, format_version):
                raise ValueError("it does not match its checksum")
        except InputError:
            raise
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise CorruptionError(
                f"{file} cannot be read: {error}. Restore the stream from a backup, or create a "
                f"new one from the stores in {path / BATCHES_DIRECTORY}."
            ) from None
        for key, entry_type in _ENTRY_TYPES.items():
            fields[key] = tuple(decode_fields(entry_type, entry) for entry in fields.get(key, ()))
        return cls(path, **fields)

    def commit(self) -> None:
        """Atomically replace `manifest.json`. All files that it lists must already be synced."""
        fields = {key: value for key, value in vars(self).items() if key != "path"}
        fields |= {key: list(map(encode_fields, fields[key])) for key in _ENTRY_TYPES}
        replace_file(self.path / MANIFEST_FILE, _encode_manifest(fields, STREAM_FORMAT_VERSION))

    @property
    def current_version(self) -> Version:
        """The latest version."""
        return self.versions[-1]

    @property
    def sample_count(self) -> int:
        """The number of rows in all batches."""
        return sum(batch.sample_count for batch in self.batches)

    def excludes_file(self, path: Location) -> bool:
        """Return whether samples were removed from a file with the same short name as `path`."""
        return digest_file_name(path) in self.excluded_files

    def get_batch_directory(self, batch_number: int) -> Path:
        """Return the directory that contains the rows of a batch."""
        return self.path / BATCHES_DIRECTORY / f"{batch_number:06}"

    def get_state_directory(self, version_number: int) -> Path:
        """Return the directory that contains the running model of a version."""
        return self.path / STATES_DIRECTORY / f"{version_number:06}"

    def get_baseline_directory(self, version_number: int) -> Path:
        """Return the directory that contains the drift baseline that a version stored."""
        return self.path / BASELINES_DIRECTORY / f"{version_number:06}"

    def with_batch(self, batch: Batch) -> Manifest:
        """Return a copy with `batch` appended."""
        return replace(self, batches=(*self.batches, batch), next_batch=batch.number + 1)

    def with_version(self, version: Version) -> Manifest:
        """Return a copy in which `version` is the current version."""
        next_version = max(self.next_version, version.number + 1)
        return replace(self, versions=(*self.versions, version), next_version=next_version)


def _encode_manifest(fields: dict[str, Any], format_version: int) -> bytes:
    """Return the JSON document that contains `fields` and the checksum of their encoding."""
    body = json.dumps(fields).encode()
    header = (
        f'{{"format_version": {format_version}, "crc32": "{compute_checksum(body)}", "stream": '
    )
    return header.encode() + body + b"}\n"
