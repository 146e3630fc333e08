"""Checkpoints of completed passes, from which a restarted job resumes.

A restarted job runs again from the beginning. Each result is keyed by a digest of the input, the
config and the arguments of its pass, so a pass either finds an exact match or is recomputed.
"""

import hashlib
import json
import logging
import os
import pickle
import shutil
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import fields, is_dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from uuid import uuid4
from zipfile import BadZipFile

import numpy as np

from ..errors import InputError

# A pass is saved if it took at least `_MIN_PASS_SECONDS`, and at least ten times the estimated time
# to save its result. The costs per byte and per array include that factor.
_MIN_PASS_SECONDS = 0.05
_BYTE_SECONDS = 1e-8
_ARRAY_SECONDS = 1e-3
# Checkpoints that took at least this long to compute are kept even after Ctrl-C.
_MIN_RETAINED_SECONDS = 60
# A background write waits up to this long for the next pass. Between passes, it would preempt a
# BLAS thread, and all other BLAS threads would wait for that one.
_MAX_WRITE_DELAY_SECONDS = 1

log = logging.getLogger(__name__)


def compute_digest(*values: Any) -> str:
    """Return a hash of `values` that is the same in every process.

    Pickle is used only to traverse the objects. No pickle is stored.
    """
    hasher = hashlib.sha256()

    class HashingPickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> str | None:
            if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
                content = hashlib.sha256(
                    np.ascontiguousarray(value).reshape(-1).view(np.uint8).data
                )
                return f"{value.dtype.str}{value.shape}{content.hexdigest()}"
            value = value.item() if isinstance(value, np.generic) else value
            return repr(value) if type(value) in (bool, int, float) else None

        def reducer_override(self, value: Any) -> Any:
            # Hash only the fields of a dataclass, so that evaluating a cached property does not
            # change its hash.
            if is_dataclass(value) and not isinstance(value, type):
                return type(value), tuple(getattr(value, field.name) for field in fields(value))
            return NotImplemented

    pickler = HashingPickler(SimpleNamespace(write=hasher.update), protocol=5)
    # Disables the memo, so that the hash depends on equality and not on identity.
    pickler.fast = True
    pickler.dump(values)
    return hasher.hexdigest()[:32]


class Checkpoints:
    """The checkpoint directory of one job.

    `record_types` are the dataclasses that a saved result may contain. A result of at most
    `max_copy_bytes` is copied, and written in the background while the job continues.
    """

    def __init__(
        self, directory: Path, job_id: str, record_types: Iterable[type], max_copy_bytes: int
    ) -> None:
        self._max_copy_bytes = max_copy_bytes
        self._writer = ThreadPoolExecutor(1)
        self._pending_write: Future[None] | None = None
        self._may_write = threading.Event()
        self._directory = directory
        self._job_id = job_id
        self._record_types = {record_type.__name__: record_type for record_type in record_types}
        self._is_resuming = self._is_owned_by_user()
        self._saved_seconds = 0.0
        self.resumed_passes: list[str] = []

    def _is_owned_by_user(self) -> bool:
        """Return whether the directory exists and belongs to this user, and can be trusted."""
        with suppress(OSError):
            return os.name != "posix" or self._directory.lstat().st_uid == os.getuid()
        return False

    @contextmanager
    def keep_on_failure(self) -> Iterator[Checkpoints]:
        """Delete the checkpoints on exit, unless the job fails in a way that can be resumed."""
        should_keep = False
        had_checkpoints = self._is_resuming
        try:
            yield self
        except InputError, KeyboardInterrupt:
            self._join_writer()  # The pending write counts toward `_saved_seconds`.
            # A rerun with a mistyped flag must not delete earlier checkpoints.
            should_keep = had_checkpoints or self._saved_seconds > _MIN_RETAINED_SECONDS
            raise
        except BaseException:
            should_keep = True
            raise
        finally:
            self._writer.shutdown(wait=False, cancel_futures=not should_keep)
            self._join_writer()
            if not should_keep:
                shutil.rmtree(self._directory, ignore_errors=True)
            elif self._directory.exists():
                log.warning(
                    "Run the job again to resume from the checkpoint in %s", self._directory
                )

    def _join_writer(self) -> None:
        self.start_pending_write()
        self._writer.shutdown()

    def start_pending_write(self) -> None:
        """End the delay of the background write, if there is one."""
        self._may_write.set()

    def load_or_compute[Result](
        self, name: str, identity: Any, compute: Callable[[], Result]
    ) -> Result:
        """Load the result of the pass `name` from its checkpoint, or compute and save it.

        `identity` must contain everything that the result depends on.
        """

        def get_path() -> Path:
            return self._directory / f"{compute_digest(self._job_id, name, identity)}.npz"

        if self._is_resuming:
            with (
                suppress(OSError, BadZipFile, ValueError, KeyError, EOFError),
                get_path().open("rb") as handle,
            ):
                archive = np.load(handle)
                result = self._decode(json.loads(archive["tree"].item()), archive)
                self.resumed_passes.append(name)
                log.info("  %s: resumed from a checkpoint", name)
                return result
        # If earlier passes were saved, this one probably is too, so it is hashed while it runs.
        wait_for_path = self._writer.submit(get_path).result if self._pending_write else get_path
        start_time = time.perf_counter()
        result = compute()
        seconds = time.perf_counter() - start_time
        if seconds > _MIN_PASS_SECONDS:
            with suppress(TypeError):  # The result has a type that cannot be saved.
                self._save(result, seconds, wait_for_path)
        return result

    def _save(self, result: Any, seconds: float, get_path: Callable[[], Path]) -> None:
        arrays: list[np.ndarray] = []
        tree = json.dumps(self._encode(result, arrays))
        if seconds <= sum(_ARRAY_SECONDS + _BYTE_SECONDS * array.nbytes for array in arrays):
            return
        if self._pending_write:
            self.start_pending_write()
            self._pending_write.result()
        if sum(array.nbytes for array in arrays) > self._max_copy_bytes:
            self._write(get_path(), tree, arrays, seconds)
        else:
            copies = [array.copy(order="K") for array in arrays]  # The caller may modify `result`.
            path = get_path()
            self._may_write.clear()
            self._writer.submit(self._may_write.wait, _MAX_WRITE_DELAY_SECONDS)
            self._pending_write = self._writer.submit(self._write, path, tree, copies, seconds)

    def _write(self, path: Path, tree: str, arrays: list[np.ndarray], seconds: float) -> None:
        with suppress(OSError):  # A checkpoint is optional.
            self._directory.mkdir(0o700, parents=True, exist_ok=True)
            if self._is_owned_by_user():
                temporary_path = self._directory / uuid4().hex
                try:
                    with temporary_path.open("wb") as handle:
                        # ZIP checksums detect corruption.
                        np.savez(handle, *arrays, tree=tree)
                    temporary_path.replace(path)
                finally:
                    # On a full disk, a partial file would take the space that the output needs.
                    temporary_path.unlink(missing_ok=True)
                self._saved_seconds += seconds

    def _encode(self, value: Any, arrays: list[np.ndarray]) -> Any:
        """Return `value` as JSON data, and append its arrays to `arrays`.

        Raises `TypeError` for an unsupported type.
        """
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            arrays.append(value)
            return {"array": len(arrays) - 1}
        if isinstance(value, np.dtype):
            return {"dtype": value.str}
        if type(value) in (list, tuple):
            items = [self._encode(item, arrays) for item in value]
            return items if isinstance(value, list) else {"tuple": items}
        if type(value) in self._record_types.values():
            return {type(value).__name__: self._encode(list(vars(value).values()), arrays)}
        if value is None or isinstance(value, int | float | np.number | np.bool_):
            return np.asarray(value).item()
        raise TypeError(type(value))

    def _decode(self, tree: Any, archive: Any) -> Any:
        """Invert `_encode`, with the arrays from `archive`."""
        if isinstance(tree, list):
            return [self._decode(item, archive) for item in tree]
        if not isinstance(tree, dict):
            return tree
        ((kind, content),) = tree.items()
        if kind in ("array", "dtype"):
            return archive[f"arr_{content}"] if kind == "array" else np.dtype(content)
        items = self._decode(content, archive)
        return tuple(items) if kind == "tuple" else self._record_types[kind](*items)
