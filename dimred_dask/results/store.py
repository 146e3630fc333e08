"""The layout of a result in its Zarr store, which `docs/results.md` describes for users."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..decomposition.model import FITTED, InputLoadings, Model, Result
from ..decomposition.outliers import OUTLIER_SCORE, OutlierScorer
from ..errors import InputError
from ..genetics.sample_identity import FittedSamples
from ..matrix.transforms import Transform
from ..preprocessing import Recipe
from ..preprocessing.registry import STORED_TRANSFORMS
from ..reductions import Scaling
from ..storage.compressed_text import CompressedText
from ..storage.labels import Labels
from ..storage.locations import Location
from ..storage.result_group import ColumnRunner, GroupWriter, ResultReader
from ..storage.stored_array import translate_read_errors
from ..stored_fields import decode_fields, encode_fields, get_field_names
from .sample_tables import SAMPLE_TABLES_KEY, read_sample_tables, write_sample_tables
from .score_table import ScoreTable

RUNNING_STATE_KEY = (
    "running"  # The subgroup and the attribute with the state of an incremental fit.
)
_ALL_LOADINGS = "all_loadings"
_INPUT_FEATURE = "input_feature"
_COMPONENT_VECTORS = "singular_values", "explained_variance", "explained_variance_ratio"
_RESERVED_NAMES = "sample", "feature", "component", "scores", "components", "model"
_NON_REPORT_ATTRIBUTES = (
    "format_version",
    "coordinates",
    "versions",
    "model",
    RUNNING_STATE_KEY,
    SAMPLE_TABLES_KEY,
)
_TRANSFORM_NAMES = {transform_type: name for name, transform_type in STORED_TRANSFORMS.items()}


class ResultWriter:
    """Writes a `Result`: first its scores, which may come from workers, and then the rest."""

    def __init__(
        self,
        store: Any,
        model: Model,
        is_incremental: bool = False,
        runner: ColumnRunner | None = None,
    ) -> None:
        self._scorer = OutlierScorer.from_model(model)
        reserved_names = [*_RESERVED_NAMES, *_COMPONENT_VECTORS, SAMPLE_TABLES_KEY]
        if model.input_loadings is not None:
            reserved_names += [_ALL_LOADINGS, _INPUT_FEATURE]
        if is_incremental:
            reserved_names.append(RUNNING_STATE_KEY)
        self._group = GroupWriter.create(store, reserved_names, runner=runner)

    def create_scores(
        self, shape: tuple[int, ...], dtype: np.dtype, coordinate_names: Sequence[str] = ()
    ) -> ScoreTable:
        """Return an array for the caller to fill with the scores and then `coordinate_names`."""
        score_shape = shape[0], shape[1] - len(coordinate_names)
        scores = self._group.create_row_array("scores", ("sample", "component"), score_shape, dtype)

        def create_coordinate(name: str) -> Any:
            # The chunks match those of the scores, so that only one task writes each of them.
            return self._group.create_coordinate(name, "sample", shape[0], dtype, scores.chunks[0])

        coordinates = [create_coordinate(name) for name in coordinate_names]
        if self._scorer is None or not shape[0]:
            return ScoreTable(scores, coordinates, None, None)
        return ScoreTable(scores, coordinates, self._scorer, create_coordinate(OUTLIER_SCORE))

    def finish(self, result: Result) -> None:
        """Write everything in `result` except the scores."""
        with self._group.defer_writes():
            attributes = self._write_arrays(result)
        self._group.finalize(result.report | attributes)

    def _write_arrays(self, result: Result) -> dict[str, Any]:
        """Write the arrays, and return the attributes that describe the subgroups."""
        model = result.model
        group = self._group
        annotations = dict(result.samples.annotations)
        if self._scorer is not None:
            annotations.pop(OUTLIER_SCORE, None)  # It is written with the scores.
        group.write_labels("sample", replace(result.samples, annotations=annotations))
        group.write_labels("feature", model.features)
        group.write_array("component", ("component",), np.arange(1, len(model.components) + 1))
        group.write_array("components", ("component", "feature"), model.components)
        for name in _COMPONENT_VECTORS:
            group.write_array(name, ("component",), getattr(model, name))
        if model.input_loadings is not None:
            self._write_input_loadings(model.input_loadings)

        values: dict[str, Any] = {
            "input_names": model.input_names,
            "offset": model.offset,
            "center": model.scaling.center,
            "scale": model.scaling.scale,
            "input_ids": model.input_ids,
            "input_width": model.input_feature_count,
            "score_means": model.score_means,
            "is_fitted": model.input_loadings and model.input_loadings.is_fitted,
        }
        transform_entries = []
        for index, transform in enumerate(model.transforms):
            entry = {"name": _TRANSFORM_NAMES[type(transform)]}
            for key, value in encode_fields(transform).items():
                if isinstance(value, np.ndarray):
                    values[f"map{index}_{key}"] = value
                else:
                    entry[key] = value
            transform_entries.append(entry)
        values = {name: value for name, value in values.items() if value is not None}
        attributes = {"model": self._write_subgroup("model", values) | {"maps": transform_entries}}
        attributes |= write_sample_tables(group, result.sample_tables)
        if result.incremental_state:
            attributes[RUNNING_STATE_KEY] = self._write_subgroup(
                RUNNING_STATE_KEY, result.incremental_state
            )
        return attributes

    def _write_input_loadings(self, loadings: InputLoadings) -> None:
        self._group.write_labels(_INPUT_FEATURE, loadings.features)
        self._group.write_array(_ALL_LOADINGS, ("component", _INPUT_FEATURE), loadings.values)

    def _write_subgroup(self, name: str, values: dict[str, Any]) -> dict[str, Any]:
        """Write the arrays among `values`. Return the other values, and the names of the arrays."""
        group = self._group.create_subgroup(name)
        array_types = np.ndarray, CompressedText
        arrays = {key: value for key, value in values.items() if isinstance(value, array_types)}
        for key, array in arrays.items():
            dims = f"{key}_entry", f"{key}_column"
            if isinstance(array, CompressedText):
                group.write_column(key, dims[0], Labels(len(array)), array)
            else:
                group.write_array(key, dims[: array.ndim], array)
        return {key: values[key] for key in values if key not in arrays} | {"arrays": list(arrays)}


def write_loaded_result(result: Result, store: Location) -> None:
    """Write a `result` whose scores are in memory."""
    writer = ResultWriter(store, result.model, is_incremental=result.incremental_state is not None)
    writer.create_scores(result.scores.shape, result.scores.dtype)[:] = result.scores
    writer.finish(result)


def to_dataset(result: Result) -> Any:
    """Return the Dataset that xarray would open if `result` were saved. Lazy scores stay lazy."""
    import xarray
    from zarr.storage import MemoryStore

    store = MemoryStore()
    ResultWriter(store, result.model).finish(
        replace(result, incremental_state=None, sample_tables={})
    )
    dataset = xarray.open_zarr(store, chunks=None).load()
    del dataset.attrs["model"]  # Its arrays are in a subgroup, which a Dataset cannot hold.
    scorer = OutlierScorer.from_model(result.model)
    if scorer is not None and len(result.samples):
        values = scorer.score_array(result.scores)
        dataset.coords[OUTLIER_SCORE] = "sample", values, {"long_name": OUTLIER_SCORE}
    return dataset.assign(scores=(("sample", "component"), result.scores)).drop_encoding()


def read_result(path: Location) -> Result:
    """Read the model. The scores, a Zarr array, and the labels of the samples stay on disk.

    The `panel_*` arrays that release 0.1.0 wrote are ignored, so they are never copied.
    """
    reader = ResultReader(path)
    if "model" not in reader.attributes:
        raise InputError(f"{path} holds no PCA or SVD model. Open it with xarray.open_zarr.")
    with translate_read_errors(path):
        model = _read_model(reader)
        result = Result(
            model,
            reader.open_labels("sample"),
            reader.open_array("scores"),
            model.report,
            sample_tables=read_sample_tables(reader),
        )
        return replace(result, model=replace(model, fitted_samples=_read_fitted_samples(result)))


def _read_model(reader: ResultReader) -> Model:
    metadata = reader.attributes["model"]
    report = {
        key: value for key, value in reader.attributes.items() if key not in _NON_REPORT_ATTRIBUTES
    }

    def read_optional_array(name: str) -> np.ndarray | None:
        return reader.read_array(f"model/{name}") if name in metadata["arrays"] else None

    def read_transform(index: int, entry: dict[str, Any]) -> Transform:
        transform_type: Any = STORED_TRANSFORMS[entry["name"]]
        values = {key: value for key, value in entry.items() if key != "name"}
        for key in get_field_names(transform_type):
            array = read_optional_array(f"map{index}_{key}")
            if array is not None:
                values[key] = array
        return decode_fields(transform_type, values)

    is_fitted = read_optional_array("is_fitted")
    input_loadings = None
    if is_fitted is not None:
        features = reader.open_labels(_INPUT_FEATURE).load()
        input_loadings = InputLoadings(reader.read_array(_ALL_LOADINGS), features, is_fitted)
    return Model(
        input_feature_count=metadata["input_width"],
        input_names=read_optional_array("input_names"),
        input_ids=read_optional_array("input_ids"),
        transforms=tuple(read_transform(*item) for item in enumerate(metadata["maps"])),
        features=reader.open_labels("feature").load(),
        scaling=Scaling(read_optional_array("center"), read_optional_array("scale")),
        offset=reader.read_array("model/offset"),
        components=reader.read_array("components"),
        singular_values=reader.read_array("singular_values"),
        explained_variance=reader.read_array("explained_variance"),
        explained_variance_ratio=reader.read_array("explained_variance_ratio"),
        recipe=Recipe.parse(report["config"]["recipe"]),
        whiten=report["config"]["whiten"],
        score_precision=np.dtype(report["score_precision"]),
        sample_count=report["fitted_shape"][0],
        solver_name=report["method"],
        status=report["accuracy"]["status"],
        max_error=report["accuracy"]["error"],
        report=report,
        layer=report.get("layer", "X"),
        is_complete=report.get("complete", True),
        input_loadings=input_loadings,
        significant_count=report.get("n_significant_components"),
        score_means=read_optional_array("score_means"),
    )


def _read_fitted_samples(result: Result) -> FittedSamples | None:
    """Return the samples that a genotype model was fitted on, if `result` has their scores."""
    samples = result.samples
    report = result.report
    if not len(samples) or not result.model.recipe.is_for_genotypes:
        return None
    if "projection" not in report:
        return FittedSamples(samples.read_names(), result.model.unwhiten(result.scores[:]))
    if not (report["config"].get("project_rest") and FITTED in samples.annotations):
        return None
    is_fitted = samples.read_column(samples.annotations[FITTED]).astype(bool)
    scores = result.model.unwhiten(result.scores[:][is_fitted])
    return FittedSamples(samples.with_mask(is_fitted).read_names(), scores)
