"""The address of a user's Dask cluster or client object, with what is needed to connect to it."""

import sys
from typing import Any, Self


class ClusterAddress(str):
    """A scheduler address that references its `owner`, a cluster or a client.

    A pickle holds only the address, because the owner's security settings contain private keys.
    """

    owner: Any

    def __new__(cls, address: str, owner: Any) -> Self:
        instance = super().__new__(cls, address)
        instance.owner = owner
        return instance

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


def convert_cluster_object(scheduler: Any) -> Any:
    """Return the `ClusterAddress` of a cluster or a connected client, or else `scheduler`."""
    if hasattr(scheduler, "scheduler_address"):
        return ClusterAddress(scheduler.scheduler_address, scheduler)
    distributed = sys.modules.get("distributed")
    if distributed and isinstance(scheduler, distributed.Client) and scheduler.scheduler:
        return ClusterAddress(scheduler.scheduler.address, scheduler)
    return scheduler
