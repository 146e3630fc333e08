"""Creation of a job's scheduler: threads, the active client, or a running or new cluster."""

import inspect
import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any

import dask.config
from dask.system import CPU_COUNT

from ..errors import ClusterError, InputError
from ..redaction import REDACTED
from ..storage.scratch import report_full_scratch
from .cluster_address import ClusterAddress
from .config import LOCAL_CLUSTER, THREADS, ClusterOptions, ExecutionConfig, SchedulerConfig
from .dask_settings import get_active_client, get_configured_worker_count, selects_processes
from .memory import RUNTIME_BYTES, get_default_budget
from .threads import ThreadScheduler
from .tls import patch_tls_close
from .workers import ignore_interrupts

if TYPE_CHECKING:
    from .cluster import ClusterScheduler

_LOOPBACK = "127.0.0.1"
_MIN_WORKER_BYTES = 2 * RUNTIME_BYTES
# The default seconds to wait while a cluster has zero workers. The second applies to batch systems
# such as Slurm, where workers wait in a queue.
_WORKER_TIMEOUT = 120
_BATCH_QUEUE_TIMEOUT = 3600
_CLOSE_TIMEOUT = 3
_MIN_SECRET_LENGTH = 4  # Masking a shorter value would garble the words of a message.

log = logging.getLogger(__name__)


@contextmanager
def open_scheduler(config: ExecutionConfig) -> Iterator[ThreadScheduler | ClusterScheduler]:
    """Yield the scheduler for one job.

    A full disk is attributed to the scratch directory, because output writers report their own
    write errors.
    """
    with report_full_scratch(config.scratch_parent), _create_scheduler(config) as scheduler:
        yield scheduler


@contextmanager
def _create_scheduler(config: ExecutionConfig) -> Iterator[ThreadScheduler | ClusterScheduler]:
    if config.scheduler is None and selects_processes():
        config = config.model_copy(update={"scheduler": LOCAL_CLUSTER})
    client = get_active_client() if config.scheduler is None else None
    if config.scheduler in (None, THREADS) and client is None:
        with closing(ThreadScheduler(config)) as thread_scheduler:
            yield thread_scheduler
        return
    from .cluster import ClusterScheduler

    with ExitStack() as stack:
        scheduler_config = config.scheduler
        owner = client  # The user's object for the cluster, if there is one.
        if isinstance(scheduler_config, ClusterAddress):
            owner = scheduler_config.owner
        if scheduler_config == LOCAL_CLUSTER:
            scheduler_config = _configure_local_cluster(config)
        elif isinstance(scheduler_config, str):
            scheduler_config = SchedulerConfig(address=scheduler_config)
        worker_timeout = None
        expected_worker_count = 1
        if isinstance(scheduler_config, SchedulerConfig):
            security = getattr(owner, "security", None)
            client = _connect(scheduler_config, security, config.workers, stack)
            worker_timeout = scheduler_config.wait
            if scheduler_config.cluster and config.workers:
                expected_worker_count = config.workers
        worker_timeout = worker_timeout or _get_default_worker_timeout(
            client if owner is None else owner
        )
        cluster = ClusterScheduler(client, config, worker_timeout, expected_worker_count)
        with cluster.configure_workers():
            yield cluster


def _get_default_worker_timeout(owner: Any) -> float:
    """Return the default timeout. It is longer for a third-party cluster, whose jobs may queue."""
    cluster = getattr(owner, "cluster", owner)
    is_third_party = cluster is not None and not type(cluster).__module__.startswith("distributed.")
    return _BATCH_QUEUE_TIMEOUT if is_third_party else _WORKER_TIMEOUT


def _configure_local_cluster(config: ExecutionConfig) -> SchedulerConfig:
    max_worker_count = max(1, (config.memory or get_default_budget()) // _MIN_WORKER_BYTES)
    options = {
        "n_workers": config.workers
        or get_configured_worker_count()
        or min(CPU_COUNT, max_worker_count),
        "threads_per_worker": 1,
        # The execution plan enforces the budget. Dask's memory limit would only pause or kill
        # workers.
        "memory_limit": 0,
        "silence_logs": logging.CRITICAL,
        "dashboard_address": f"{_LOOPBACK}:0",
    }
    return SchedulerConfig(cluster="LocalCluster", options=options)


def _connect(
    scheduler_config: SchedulerConfig, security: Any, worker_count: int | None, stack: ExitStack
) -> Any:
    """Return a client of the scheduler, after starting its cluster if it has no address."""
    from distributed import Client, LocalCluster

    if scheduler_config.tls:
        security = scheduler_config.tls.create_security()
        patch_tls_close()  # Before a scheduler in this process accepts connections.
    target = scheduler_config.address or _start_cluster(
        scheduler_config, worker_count, security, stack
    )
    try:
        client = Client(target, set_as_default=False, security=security)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        if str(target).startswith("tls:") and not security:
            cause = "it needs TLS settings, under scheduler.tls."
        else:
            cause = str(error.__cause__ or error)
        raise InputError(f"Cannot connect to the Dask scheduler at {target}: {cause}") from None
    stack.callback(_close_client, client)
    if isinstance(target, LocalCluster) and scheduler_config.options.get("dashboard_address"):
        log.info("Dask dashboard: %s", target.dashboard_link)
    if isinstance(target, LocalCluster) and target.processes:
        # A terminal also sends SIGINT to the workers, but only the client should stop them.
        client.run(ignore_interrupts, on_error="ignore")
    return client


def _close_client(client: Any) -> None:
    with suppress(Exception):  # Closing fails if the scheduler is already lost.
        client.close(timeout=_CLOSE_TIMEOUT)


def _start_cluster(
    scheduler_config: SchedulerConfig, worker_count: int | None, security: Any, stack: ExitStack
) -> Any:
    """Start a cluster that stops when `stack` exits."""
    cluster_class = _import_cluster_class(str(scheduler_config.cluster))
    security_options = {"security": security} if security else {}
    options = _add_loopback_defaults(cluster_class, scheduler_config.options) | security_options
    try:
        cluster = stack.enter_context(cluster_class(**options))
        if worker_count or not cluster.plan:
            cluster.scale(worker_count or 1)
    except (TypeError, ValueError) as error:
        cause = _redact_options(error, scheduler_config)
        raise InputError(
            f"{scheduler_config.cluster} does not take these options: {cause}"
        ) from None
    except (RuntimeError, OSError) as error:
        raise ClusterError(
            f"{scheduler_config.cluster} did not start: {_redact_options(error, scheduler_config)} "
            "A script that starts processes must run its work under "
            '`if __name__ == "__main__":`.'
        ) from None
    return cluster


def _redact_options(error: Exception, scheduler: SchedulerConfig) -> str:
    """Return the message of `error`, which can quote a job script, without non-public options."""
    public_options = ClusterOptions(scheduler.options).get_public_options()
    pending = [value for name, value in scheduler.options.items() if name not in public_options]
    message = str(error)
    while pending:
        value = pending.pop()
        if isinstance(value, dict):
            pending.extend(value.values())
        elif isinstance(value, list | tuple):
            pending.extend(value)
        elif isinstance(value, str) and len(value) >= _MIN_SECRET_LENGTH:
            message = message.replace(value, REDACTED)
    return message


def _import_cluster_class(name: str) -> Any:
    module, _, attribute = name.rpartition(".")
    try:
        cluster_class = getattr(import_module(module or "distributed"), attribute)
    except (ImportError, AttributeError) as error:
        raise InputError(f"The cluster class {name} cannot be imported: {error}.") from None
    if not (
        inspect.isclass(cluster_class)
        and hasattr(cluster_class, "scale")
        and hasattr(cluster_class, "get_client")
    ):
        raise InputError(f"{name} is not a Dask cluster class, such as dask_jobqueue.SLURMCluster.")
    return cluster_class


def _add_loopback_defaults(cluster_class: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Return `options` with defaults that bind the scheduler and dashboards to loopback.

    Anyone who can reach a scheduler can run code on it, so a network interface is used only if
    the user names it.
    """
    parameters = inspect.signature(cluster_class).parameters
    dashboard_address = f"{_LOOPBACK}:0"
    host_options = {} if options.get("interface") else {"host": _LOOPBACK}
    if "scheduler_kwargs" in parameters:  # As in LocalCluster.
        dashboard_options = {
            "dashboard_address": dashboard_address,
            "worker_dashboard_address": dashboard_address,
        }
        scheduler_options = {"scheduler_kwargs": {"dashboard": "dashboard_address" in options}}
        return host_options | dashboard_options | scheduler_options | options
    if "scheduler_options" not in parameters or not hasattr(cluster_class, "job_cls"):
        return options
    # dask-jobqueue also reads options from the Dask config.
    site_config = dask.config.get(
        f"jobqueue.{options.get('config_name', cluster_class.job_cls.config_name)}", {}
    )
    user_options = options.get("scheduler_options") or site_config.get("scheduler-options") or {}
    if host_options and not (
        site_config.get("interface") or {"host", "interface"} & set(user_options)
    ):
        raise InputError(
            f"{cluster_class.__name__} needs the option interface: the network between the nodes, "
            "such as ib0 or eth0. Without it, no other node can reach the scheduler."
        )
    return options | {"scheduler_options": {"dashboard_address": dashboard_address, **user_options}}
