"""Conversion of any input to a chunked Zarr store with checksums."""

from pathlib import Path

from ..errors import InputError
from ..execution import ExecutionConfig
from ..matrix import ExecutionContext
from ..notices import get_recorded_warnings, issue_warning
from ..preprocessing.saved_statistics import create_statistics_reduction, save_statistics
from ..readers.inputs import open_matrix
from ..readers.labeled_matrix import LabeledMatrix
from ..readers.omissions import list_omitted_elements
from ..reductions.data_profile import IntegerProfile
from ..results.anndata_writer import AnnDataWriter
from ..results.column_tasks import ColumnTaskRunner
from ..storage.atomic_writes import stage_store
from ..storage.locations import Location
from ..storage.ownership import (
    CONVERTED_ATTRIBUTES,
    StoreType,
    get_store_type,
)
from ..storage.zarr_arrays import open_zarr
from .row_storage import StoragePlan, compute_row_profile, plan_storage, store_values
from .runtime import run_job


class ConversionJob:
    """Writes an input as an AnnData Zarr store."""

    checkpoint_config = None

    def create_plan(self, context: ExecutionContext, data: LabeledMatrix) -> StoragePlan:
        omitted_elements = list_omitted_elements(data)
        if omitted_elements:
            issue_warning(
                f"Only {data.layer} and its labels are converted, and not "
                f"{', '.join(omitted_elements)}. Keep {data.name} if you need those. To convert "
                "another matrix, set --layer (layer=)."
            )
        return plan_storage(context, data)

    def run(
        self, context: ExecutionContext, plan: StoragePlan, output: Location | None, overwrite: bool
    ) -> None:
        assert output is not None
        matrix = plan.load_rows(context)
        data = matrix.data
        indptr = observer = None
        if data.source.is_sparse:
            indptr = compute_row_profile(context, matrix, matrix.feature_indices).indptr
            profile = IntegerProfile(*context.compute_profile(matrix).integer_profile)
            if profile.is_integer and isinstance(output, Path):
                observer = create_statistics_reduction(context, matrix)
        attributes = CONVERTED_ATTRIBUTES | {"warnings": get_recorded_warnings()}
        with stage_store(output, overwrite, StoreType.CONVERSION) as store:
            runner = ColumnTaskRunner(context, matrix.max_concurrency)
            writer = AnnDataWriter(store, data.samples, data.features, attributes, runner)
            statistics = store_values(
                context, matrix, indptr, writer, use_narrow_types=True, observer=observer
            )
            if observer:
                save_statistics(context, matrix, statistics, writer.csr_group, store / "X")
            _check_readable(store, data.name)


def convert(
    data: LabeledMatrix, execution_config: ExecutionConfig, output: Location, overwrite: bool
) -> None:
    """Write `data` to `output` as an AnnData Zarr store."""
    run_job(ConversionJob(), data, execution_config, output, overwrite, StoreType.CONVERSION)


def read_conversion_warnings(path: Location) -> list[str]:
    """Return the warnings that `convert` stored at `path`, or an empty list for another input."""
    if get_store_type(path) != StoreType.CONVERSION:
        return []
    return open_zarr(path).attrs.get("warnings", [])


def _check_readable(store: Location, input_name: str) -> None:
    """Open the staged `store`, so that an unreadable store is never published."""
    try:
        open_matrix(store).describe()
    except InputError as error:
        cause = str(error).replace(f"{store}/", "").replace(str(store), "the store")
        raise InputError(f"{input_name} cannot be converted: {cause}") from None
