"""Private scratch directories. A run removes those whose process no longer exists."""

import errno
import os
import re
import shutil
import socket
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import psutil

from ..errors import DimredError

_DEFAULT_TEMP_DIRECTORY = Path("/tmp")
_DISK_TEMP_DIRECTORY = Path("/var/tmp")
_DISK_FULL_ERRNOS = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
_SHORT_WRITE = re.compile(r"\d+ requested and \d+ written")  # `numpy.save` sets no errno.


def is_disk_full(error: BaseException) -> bool:
    """Return whether a write failed on a full disk, a quota or a limit on the file size."""
    if not isinstance(error, OSError):
        return False
    return error.errno in _DISK_FULL_ERRNOS or _SHORT_WRITE.search(str(error)) is not None


def get_error_cause(error: OSError) -> str:
    """Return the operating system's text for `error`, without temporary file names."""
    return os.strerror(error.errno) if error.errno else str(error)


def create_scratch_error(directory: Path, error: OSError) -> DimredError:
    """Return the error to raise when a write below the scratch `directory` raised `error`."""
    diagnosis = " The disk is full, or a quota is exceeded." if is_disk_full(error) else ""
    return DimredError(
        f"Scratch files cannot be written in {directory}: {get_error_cause(error)}.{diagnosis} "
        "Choose another directory with --scratch (scratch=)."
    )


@contextmanager
def report_full_scratch(directory: Path) -> Iterator[None]:
    """Attribute a full disk inside the context to the scratch `directory`."""
    try:
        yield
    except OSError as error:
        if is_disk_full(error):
            raise create_scratch_error(directory, error) from error
        raise


def get_temp_directory() -> Path:
    """Return the system's temporary directory, or /var/tmp if the default /tmp is a tmpfs.

    Spilling to tmpfs would free no memory.
    """
    try:
        directory = Path(tempfile.gettempdir())
    # `tempfile` raises this if it cannot write a test file in any candidate directory.
    except FileNotFoundError as error:
        raise DimredError(
            "No temporary directory can be written: the disks are full or read-only. Choose a "
            "directory with --scratch (scratch=)."
        ) from error
    is_implicit = directory == _DEFAULT_TEMP_DIRECTORY and "TMPDIR" not in os.environ
    if is_implicit and os.access(_DISK_TEMP_DIRECTORY, os.W_OK) and _is_tmpfs(directory):
        return _DISK_TEMP_DIRECTORY
    return directory


@cache
def _is_tmpfs(directory: Path) -> bool:
    mounts = psutil.disk_partitions(all=True)
    return any(mount.fstype == "tmpfs" and Path(mount.mountpoint) == directory for mount in mounts)


def create_private_directory(parent: Path | None, prefix: str = "dimred-") -> Path:
    """Create a directory in `parent` whose name contains the host ID and the process ID.

    Directories of this host whose process no longer exists are removed first.
    """
    parent = parent or get_temp_directory()
    host_prefix = f"{prefix}{_get_host_id()}-"
    name_pattern = re.compile(re.escape(host_prefix) + r"(\d+)-\w+")
    with suppress(OSError):
        for name in os.listdir(parent):  # noqa: PTH208
            pid_match = name_pattern.fullmatch(name)
            if pid_match and not psutil.pid_exists(int(pid_match[1])):
                shutil.rmtree(parent / name, ignore_errors=True)
    return Path(tempfile.mkdtemp(prefix=f"{host_prefix}{os.getpid()}-", dir=parent))


@contextmanager
def use_private_directory(parent: Path | None, prefix: str = "dimred-") -> Iterator[Path]:
    """Yield a directory from `create_private_directory`, and remove it on exit."""
    directory = create_private_directory(parent, prefix)
    try:
        yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def _get_host_id() -> str:
    """Return an identifier of the host and PID namespace, within which process IDs are unique."""
    namespace_link = Path("/proc/self/ns/pid")
    boot_id_file = Path("/proc/sys/kernel/random/boot_id")
    # The boot ID distinguishes hosts that share both a file system and a host name.
    host_properties = (
        socket.gethostname(),
        namespace_link.exists() and namespace_link.readlink(),
        boot_id_file.exists() and boot_id_file.read_text(),
    )
    return f"{zlib.crc32(str(host_properties).encode()):08x}"
