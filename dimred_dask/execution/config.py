"""Options that select where a job runs and how much memory it may use."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Annotated, Any, Self

import dask.config
from dask.utils import parse_bytes
from pydantic import (
    AfterValidator,
    Field,
    field_validator,
    model_serializer,
    model_validator,
)

from ..errors import InputError, check_accessible, check_exists, format_suggestion
from ..parser_threads import PARSER_THREAD_BYTES, limit_parser_threads
from ..redaction import REDACTED
from ..settings import ConfigModel
from ..storage.scratch import get_temp_directory
from .blas import limit_blas_threads
from .cluster_address import ClusterAddress, convert_cluster_object
from .dask_settings import select_thread_count
from .memory import MemoryBudget, get_default_budget

THREADS = "threads"
LOCAL_CLUSTER = "local-cluster"
_MIN_MEMORY_BYTES = 100_000  # A smaller number is almost certainly missing its unit.

# String options of Dask's cluster classes that never contain a secret. Any other string can,
# because a job script or an environment can export a key under any name.
_PUBLIC_CLUSTER_OPTIONS = frozenset(
    {"account", "dashboard_address", "host", "interface", "local_directory", "log_directory"}
    | {"memory", "memory_limit", "name", "project", "protocol", "queue", "walltime"}
)


class ClusterOptions(dict[str, Any]):
    """The arguments of a cluster class. Its repr and its pickle omit those that can be secret."""

    def get_public_options(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in self.items()
            if name in _PUBLIC_CLUSTER_OPTIONS or isinstance(value, int | float | None)
        }

    def __repr__(self) -> str:
        return repr(dict.fromkeys(self, REDACTED) | self.get_public_options())

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.get_public_options(),)

    def __copy__(self) -> Self:
        return type(self)(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return type(self)(copy.deepcopy(dict(self), memo))


def protect_cluster_options(scheduler: Any) -> Any:
    """Return `scheduler` in a form that can be copied, printed and pickled without its secrets."""
    options = scheduler.get("options") if isinstance(scheduler, dict) else None
    if isinstance(options, dict) and not isinstance(options, ClusterOptions):
        return scheduler | {"options": ClusterOptions(options)}
    return convert_cluster_object(scheduler)


class TlsConfig(ConfigModel):
    """The paths of the TLS certificate files for a cluster."""

    ca_file: Path
    cert: Path
    key: Path | None = None  # None if the key is in the certificate file.

    def create_security(self) -> Any:
        """Return a `distributed.Security` that uses these files for all roles."""
        from distributed import Security

        files = {name: file and str(file.expanduser()) for name, file in self}
        for file in filter(None, files.values()):
            check_exists(Path(file), require_file=True, description="The TLS file")
        roles = {
            f"tls_{role}_{name}": files[name]
            for role in ("client", "scheduler", "worker")
            for name in ("cert", "key")
        }
        return Security(require_encryption=True, tls_ca_file=files["ca_file"], **roles)


class SchedulerConfig(ConfigModel):
    """The address of a running Dask scheduler, or a cluster class to start with its options."""

    address: str | None = None
    cluster: str | None = None  # A class, such as dask_jobqueue.SLURMCluster.
    options: Annotated[dict[str, Any], AfterValidator(ClusterOptions)] = Field(
        default_factory=dict, repr=False
    )
    tls: TlsConfig | None = None
    wait: float | None = Field(default=None, gt=0)  # Timeout in seconds for a worker to connect.
    allow_unencrypted_credentials: bool = False

    @model_validator(mode="after")
    def _check_address_or_cluster(self) -> Self:
        if (self.address is None) == (self.cluster is None) or (self.address and self.options):
            raise ValueError("set either an address, or a cluster class with its options")
        return self

    @model_serializer
    def _serialize_name(self) -> str | None:
        """Serialize only the address or class name: results store it, and options can be secret."""
        return self.address or self.cluster


class ExecutionConfig(ConfigModel):
    """The scheduler, worker count, memory budget in bytes and scratch directory of a job."""

    # None follows Dask's config: an active client, or else threads.
    scheduler: str | SchedulerConfig | None = None
    workers: int | None = Field(default=None, ge=1, le=4096)
    memory: int | None = None
    scratch: Path | None = None

    @classmethod
    def nest_keywords(cls, keywords: dict[str, Any]) -> dict[str, Any]:
        """Return `keywords` with the fields of this class nested under the key "compute"."""
        config_keywords = {key: value for key, value in keywords.items() if key in cls.model_fields}
        job_keywords = {key: value for key, value in keywords.items() if key not in config_keywords}
        return job_keywords | {"compute": config_keywords}

    @property
    def scratch_parent(self) -> Path:
        """The existing directory in which a job creates its private scratch directory."""
        configured_path = self.scratch or dask.config.get("temporary-directory", None)
        directory = Path(configured_path or get_temp_directory()).expanduser().resolve()
        check_accessible(directory)
        if not directory.is_dir():
            raise InputError(
                f"The scratch directory {directory} does not exist. Create it, or set "
                "--scratch (scratch=) to another directory."
            )
        return directory

    def limit_blas_threads(self) -> AbstractContextManager[None]:
        """Return a context manager that limits BLAS to `workers` threads."""
        return limit_blas_threads(select_thread_count(self.workers))

    def limit_parser_threads(self) -> AbstractContextManager[None]:
        """Return a context manager that limits parser threads by `workers` and `memory`."""
        budget = MemoryBudget(self.memory or get_default_budget())
        max_count = max(budget.available_bytes // (2 * PARSER_THREAD_BYTES), 1)
        return limit_parser_threads(min(select_thread_count(self.workers), max_count))

    @field_validator("scheduler", mode="before")
    @classmethod
    def _parse_scheduler(cls, scheduler: Any) -> Any:
        if isinstance(scheduler, dict):
            return SchedulerConfig.parse(scheduler)
        if not isinstance(scheduler, str) or ":" in scheduler:
            return scheduler
        if scheduler.lower() not in (THREADS, LOCAL_CLUSTER):
            hint = format_suggestion(scheduler, [THREADS, LOCAL_CLUSTER, "tcp://HOST:PORT"])
            raise ValueError(f"unknown scheduler '{scheduler}'. {hint}")
        return scheduler.lower()

    @field_validator("scheduler", mode="wrap")
    @classmethod
    def _keep_cluster_object(cls, scheduler: Any, validate: Callable[[Any], Any]) -> Any:
        scheduler = convert_cluster_object(scheduler)
        return scheduler if isinstance(scheduler, ClusterAddress) else validate(scheduler)

    @field_validator("scratch", mode="before")
    @classmethod
    def _check_local_path(cls, scratch: Any) -> Any:
        if "://" in str(scratch):
            raise ValueError("must be a local directory, not a URL")
        return scratch

    @field_validator("memory", mode="before")
    @classmethod
    def _parse_memory(cls, memory: Any) -> Any:
        try:
            size = parse_bytes(memory) if isinstance(memory, str) else memory
        except ValueError, OverflowError:
            raise ValueError(f"'{memory}' is not a size, such as 2GB or 500MB.") from None
        if isinstance(size, int | float) and size < _MIN_MEMORY_BYTES:
            raise ValueError(f"{size} bytes is too small. Add a unit, as in 2GB or 500MB.")
        return size
