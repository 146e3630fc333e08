"""The state of each stream version: its running model, stored as a result without samples."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import starmap
from pathlib import Path
from typing import Any

from ..decomposition.incremental import IncrementalModel
from ..decomposition.incremental.model import limit_warnings
from ..decomposition.model import Model
from ..decomposition.options import DecompositionOptions
from ..errors import CorruptionError, InputError
from ..jobs.runtime import add_input_context
from ..matrix import ExecutionContext
from ..matrix.transforms import Transform
from ..results.incremental_state import create_incremental_result, read_incremental_model
from ..results.store import read_result, write_loaded_result
from ..storage.checksums import check_integrity, verify_checksums, write_checksums
from .manifest import Batch, Manifest, Version
from .reader import open_rows
from .replay import allow_ambiguous_chromosomes, allow_unseen_levels
from .transaction import complete_interrupted_removal, remove_directory
from .watch_state import WatchState, describe_rejection

_MODEL_STORE = "model.zarr"


def write_state(
    manifest: Manifest, version_number: int, incremental_model: IncrementalModel, model: Model
) -> str:
    """Write the state directory of a version, and return its checksum for `Version.checksum`."""
    directory = manifest.get_state_directory(version_number)
    remove_directory(directory)  # An interrupted writer may have left one.
    write_loaded_result(
        create_incremental_result(incremental_model, model), directory / _MODEL_STORE
    )
    return write_checksums(directory)


def read_model(manifest: Manifest) -> Model:
    """Return the running model of the current version, without its accumulated statistics."""
    with _open_current_state(manifest) as store_path:
        return read_result(store_path).model


def read_state(manifest: Manifest) -> tuple[IncrementalModel, Model]:
    """Return the `IncrementalModel` of the current version, and its solved `Model`."""
    with _open_current_state(manifest) as store_path:
        model = read_result(store_path).model
        incremental_model = read_incremental_model(store_path, model)
    assert incremental_model is not None
    return incremental_model, model


def find_state_errors(manifest: Manifest, version: Version) -> list[str]:
    """Return a message for each missing or modified file in the state directory of `version`."""
    return verify_checksums(
        manifest.get_state_directory(version.number), version.checksum, read_chunks=True
    )


@contextmanager
def _open_current_state(manifest: Manifest) -> Iterator[Path]:
    """Yield the path of the model store. Read errors due to corruption become `CorruptionError`."""
    version = manifest.current_version
    directory = manifest.get_state_directory(version.number)
    remedy = "The running model is corrupt. Run `dimred stream refit` to rebuild it from the rows."
    check_integrity(directory, version.checksum, remedy)
    try:
        yield directory / _MODEL_STORE
    except InputError as error:
        state_errors = find_state_errors(manifest, version)
        if state_errors:
            raise CorruptionError(f"{state_errors[0]}. {remedy}") from error
        raise


def read_current_version(path: Path) -> tuple[Manifest, Model]:
    """Return the manifest and the running model of the stream at `path`, from the same version."""
    return read_consistently(path, lambda manifest: (manifest, read_model(manifest)))


def read_consistently[T](path: Path, read: Callable[[Manifest], T]) -> T:
    """Return `read(manifest)`, retrying if it fails and a newer manifest has been committed.

    Readers take no lock, so a concurrent writer can delete the files that they are reading.
    """
    complete_interrupted_removal(path)
    manifest = Manifest.read(path)
    while True:
        try:
            return read(manifest)
        except InputError:
            latest_manifest = Manifest.read(path)
            if latest_manifest == manifest:
                raise
            manifest = latest_manifest


def build_state(
    manifest: Manifest,
    frozen_batch_count: int,
    context: ExecutionContext,
    input_name: str | None = None,
    is_recipe_explicit: bool = True,
    frozen_transforms: tuple[Transform, ...] | None = None,
) -> IncrementalModel:
    """Fit the running model on all stored batches of `manifest`.

    Parameters
    ----------
    manifest
        The batches and the options of the stream.
    frozen_batch_count
        The number of leading batches on which the frozen parameters of the recipe are fitted.
    context
        Runs the passes.
    input_name
        The name of the rows in messages. The default is the path of the stream.
    is_recipe_explicit
        False if the recipe is the default for the input. The stored config does not record this.
    frozen_transforms
        The transforms that were fitted on those leading batches, if they are known.
    """
    rows = open_rows(manifest, manifest.batches[:frozen_batch_count], name=input_name)
    later_batches = manifest.batches[frozen_batch_count:]
    options = get_refit_options(manifest)
    recipe = replace(
        options.recipe, is_explicit=is_recipe_explicit, frozen_transforms=frozen_transforms
    )
    options = options.model_copy(update={"recipe": recipe})
    with add_input_context(rows):
        initial_model = IncrementalModel.from_first_batch(context, rows, options, manifest.state)
        return add_stored_batches(initial_model, manifest, later_batches, context)


def add_stored_batches(
    incremental_model: IncrementalModel,
    manifest: Manifest,
    batches: Sequence[Batch],
    context: ExecutionContext,
) -> IncrementalModel:
    """Return `incremental_model` with the rows of `batches`, which an append has accepted."""
    if not batches:
        return incremental_model
    transforms = incremental_model.transforms
    lenient_model = replace(incremental_model, transforms=allow_unseen_levels(transforms))
    updated_model = lenient_model.add_batch(context, open_rows(manifest, batches))
    return replace(updated_model, transforms=transforms)


def parse_options(manifest: Manifest, **overrides: Any) -> DecompositionOptions:
    """Return the options in `manifest`, with the recipe's paths resolved against the stream."""
    options = DecompositionOptions.parse(manifest.config | overrides, str(manifest.path))
    return options.model_copy(update={"recipe": options.recipe.with_paths(manifest.path.joinpath)})


def get_refit_options(manifest: Manifest, **overrides: Any) -> DecompositionOptions:
    """Return the options with which the recipe is fitted on stored rows."""
    options = parse_options(manifest, **overrides)
    if not manifest.versions:
        return options
    return allow_ambiguous_chromosomes(options, partial(read_model, manifest))


def has_stale_recipe(manifest: Manifest) -> bool:
    """Return whether the recipe has frozen parameters that predate the last batch."""
    has_later_batches = manifest.current_version.frozen_batch_count < len(manifest.batches)
    return has_later_batches and bool(parse_options(manifest).recipe.learned_quantities)


def add_stream_report(
    model: Model, manifest: Manifest, fit_warnings: Sequence[str] = (), *, frozen: bool
) -> Model:
    """Return `model` with the version and the warnings of the stream in its report.

    `frozen` is True if the frozen parameters of `model` were fitted on only some of the rows.
    """
    stream_report = {
        "path": str(manifest.path),
        "version": manifest.current_version.number,
        "frozen": frozen,
    }
    rejected_files = WatchState(manifest.path).read_rejected_files()
    rejections = starmap(describe_rejection, rejected_files.items())
    messages = limit_warnings([*collect_warnings(manifest), *rejections, *fit_warnings])
    report = model.report | {"stream": stream_report, "layer": manifest.layer, "warnings": messages}
    return replace(model, layer=manifest.layer, report=report)


def collect_warnings(manifest: Manifest) -> list[str]:
    """Return the warnings of the operations that led to the current version."""
    return limit_warnings(
        message for version in manifest.versions for message in version.report.get("warnings", ())
    )
