"""Translates scanpy's arguments `use`, `out` and `mask` to the keys of an AnnData."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .errors import InputError
from .readers.inputs import is_instance

_OUTPUT_AXES = {"embedding": "obs", "loadings": "var"}


@dataclass(frozen=True)
class OutputKeys:
    """The keys under which a PCA is stored in `obsm`, `varm` and `uns`."""

    obsm: str = "X_pca"
    varm: str | None = "PCs"  # None if the loadings are not stored.
    uns: str = "pca"


def resolve_input(use: Any, layer: str | None, obsm: str | None) -> tuple[str | None, str | None]:
    """Return the `layer` and `obsm` that the accessor `use` selects, or those that are passed."""
    if use is None:
        return layer, obsm
    if layer is not None or obsm is not None:
        raise InputError("use replaces layer and obsm. Pass only one of them.")
    from anndata.acc import LayerAcc

    accessor = _parse_accessor(use, "use")
    if isinstance(accessor, LayerAcc):
        return accessor.k, None
    return None, _get_embedding_key(accessor, "obs", "use")


def resolve_output(out: Any, key_added: str | None) -> OutputKeys | None:
    """Return the keys to write, or None if `out` is True and the results are returned."""
    if out is True:
        return None
    if out is False:
        return OutputKeys(key_added, key_added, key_added) if key_added else OutputKeys()
    if key_added is not None:
        raise InputError("out replaces key_added. Pass only one of them.")
    if not isinstance(out, Mapping):
        key = _get_embedding_key(_parse_accessor(out, "out"), "obs", "out")
        return OutputKeys(key, key, key)
    if "embedding" not in out or out.keys() - _OUTPUT_AXES.keys():
        raise InputError(
            f"out must have the key 'embedding' and may have 'loadings', but has {list(out)}."
        )
    keys = {
        name: _get_embedding_key(
            _parse_accessor(value, "out"), _OUTPUT_AXES[name], f"out['{name}']"
        )
        for name, value in out.items()
    }
    is_default = keys["embedding"] == OutputKeys.obsm
    uns_key = OutputKeys.uns if is_default else keys["embedding"]
    return OutputKeys(keys["embedding"], keys.get("loadings"), uns_key)


def resolve_mask(adata: Any, mask: Any) -> Any:
    """Convert an accessor, or text such as "var.name", to a column name or an array."""
    if (
        isinstance(mask, str)
        and mask not in adata.var.columns
        and mask.startswith(("var.", "varm."))
    ):
        mask = _parse_accessor(mask, "mask")
    if not is_instance(mask, "anndata.acc", "AdRef"):
        return mask
    from anndata.acc import MetaAcc

    if isinstance(mask.acc, MetaAcc) and mask.acc.dim == "var":
        return mask.idx
    if mask not in adata:
        raise InputError(f"mask={mask!r} is not in the AnnData.")
    return adata[mask]


def _parse_accessor(value: Any, parameter: str) -> Any:
    if not isinstance(value, str):
        return value
    from anndata.acc import A

    try:
        return A.resolve(value)
    except ValueError as error:
        raise InputError(f"{parameter}='{value}' is not an AnnData accessor: {error}") from None


def _get_embedding_key(accessor: Any, axis: str, parameter: str) -> str:
    from anndata.acc import MultiAcc

    if not isinstance(accessor, MultiAcc) or accessor.dim != axis:
        raise InputError(
            f"{parameter} cannot be {accessor!r}. Pass an entry of {axis}m, as in '{axis}m.name'."
        )
    return accessor.k
