"""Atomic publication of a store in object storage, which has no rename.

A run writes under OUTPUT/.dimred-stage/RUN/new. The server then copies the objects to OUTPUT,
the root metadata last, because no reader opens a store without it. An existing store is first
copied to RUN/old, so that a complete store exists at all times.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from uuid import uuid4

from ..errors import DimredError
from .locations import Url
from .ownership import check_no_collisions
from .zarr_markers import ZARR_METADATA_FILES

_STAGING_PREFIX = ".dimred-stage"
_CLAIM_FILE = "claim"
_ROOT_METADATA_KEYS = {*ZARR_METADATA_FILES, ".zmetadata"}
_STAGED_ROOT_METADATA_KEY = re.compile(r"\b(old|new)/[^/]+$")
_MAX_CONCURRENT_REQUESTS = 16


class PrefixContents:
    """The objects under the prefix `output`.

    Attributes
    ----------
    keys : set of str
        The keys outside the staging prefix.
    staged_keys : set of str
        The keys under the staging prefix.
    has_root_metadata : bool
        Whether `output` can be opened as a Zarr store.
    backup : Url or None
        The copy of the old store that a run made before it was killed.
    leftover_keys : set of str
        The `keys` that such a run had not yet deleted, or had already copied.
    """

    def __init__(self, output: Url) -> None:
        all_keys = set(output.list_objects())
        self.staged_keys = {key for key in all_keys if key.startswith(f"{_STAGING_PREFIX}/")}
        self.keys = all_keys - self.staged_keys
        self.has_root_metadata = not self.keys.isdisjoint(ZARR_METADATA_FILES)
        # Each is [run ID, "old" or "new", key in the store].
        staged_entries = [key.split("/", 3)[1:] for key in self.staged_keys if key.count("/") > 2]
        backups = (
            output / _STAGING_PREFIX / run_id / "old"
            for run_id, version, key in staged_entries
            if version == "old" and key in ZARR_METADATA_FILES
        )
        self.backup = next(backups, None)
        staged_store_keys = {key for *_, key in staged_entries}
        self.leftover_keys = set() if self.has_root_metadata else self.keys & staged_store_keys


def check_writable(output: Url) -> None:
    """Write and delete an object under `output`, to detect missing permissions early."""
    _write_claim(output).delete()


def _write_claim(output: Url) -> Url:
    """Write a marker object for this run. A run that publishes deletes the markers of all runs."""
    claim = output / _STAGING_PREFIX / uuid4().hex / _CLAIM_FILE
    claim.write(b"A run is writing here.")
    return claim


@contextmanager
def stage_remote_store(output: Url, check_replaceable: Callable[[], set[str]]) -> Iterator[Url]:
    """Yield a staging prefix that is published as `output` if the `with` body succeeds.

    `check_replaceable` raises if `output` must not be replaced, and returns the keys to keep.
    """
    claim = _write_claim(output)
    run_prefix = claim.parent
    try:
        yield run_prefix / "new"
        new_keys = set((run_prefix / "new").list_objects())
        contents = PrefixContents(output)
        # After the listing, so that an object that is added in between is not deleted.
        foreign_keys = check_replaceable()
        check_no_collisions(output, foreign_keys, new_keys)
        replaced_keys = contents.keys - foreign_keys
        # There is no lock: the first run to reach this line aborts the others.
        if not claim.is_file():
            raise DimredError(
                f"Another run has written {output} in the meantime. Its output is kept."
            )
        claim_keys = {key for key in contents.staged_keys if key.endswith(f"/{_CLAIM_FILE}")}
        _delete_objects(output, claim_keys)
        old_keys = replaced_keys if contents.has_root_metadata else set()
        _copy_objects(output, run_prefix / "old", old_keys)
    except BaseException:
        _discard_run(run_prefix)
        raise
    try:
        _delete_objects(output, replaced_keys)
        _copy_objects(run_prefix / "new", output, new_keys)
    except BaseException as error:
        try:
            _delete_objects(output, new_keys | replaced_keys)
            _copy_objects(run_prefix / "old", output, old_keys)
        except DimredError:
            if old_keys:
                raise DimredError(
                    f"{error} The old result is intact in {run_prefix / 'old'}."
                ) from None
        else:
            _discard_run(run_prefix)
        raise
    with suppress(DimredError):  # The store is published. The next run repeats the cleanup.
        backup_keys = {f"{_STAGING_PREFIX}/{run_prefix.name}/old/{key}" for key in old_keys}
        _delete_objects(output, contents.staged_keys | backup_keys)


def _discard_run(run_prefix: Url) -> None:
    with suppress(DimredError):
        _delete_objects(run_prefix, run_prefix.list_objects())


def _copy_objects(source: Url, target: Url, keys: set[str]) -> None:
    """Copy `keys`, the root metadata last, so that an incomplete store cannot be opened."""
    for key_group in keys - _ROOT_METADATA_KEYS, keys & _ROOT_METADATA_KEYS:
        _run_concurrently(lambda key: (source / key).copy_to(target / key), key_group)


def _delete_objects(prefix: Url, keys: Collection[str]) -> None:
    """Delete `keys`, the root metadata first, so that an incomplete store cannot be opened."""
    metadata_keys = {
        key for key in keys if key in _ROOT_METADATA_KEYS or _STAGED_ROOT_METADATA_KEY.search(key)
    }
    for key_group in metadata_keys, set(keys) - metadata_keys:
        _run_concurrently(lambda key: (prefix / key).delete(), key_group)


def _run_concurrently(send_request: Callable[[str], None], keys: Iterable[str]) -> None:
    with ThreadPoolExecutor(_MAX_CONCURRENT_REQUESTS) as pool:
        list(pool.map(send_request, keys))
