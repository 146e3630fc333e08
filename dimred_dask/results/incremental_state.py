"""The state of a running model in a result store."""

from dataclasses import replace
from typing import Any

from ..blocks import Moments
from ..decomposition.incremental.exact import ExactState
from ..decomposition.incremental.model import IncrementalModel
from ..decomposition.incremental.sketch import SketchState
from ..decomposition.model import Model, Result
from ..decomposition.options import DecompositionOptions
from ..storage.locations import Location
from ..storage.result_group import ResultReader
from ..storage.stored_array import translate_read_errors
from ..stored_fields import decode_fields, encode_fields
from .store import RUNNING_STATE_KEY

_STATE_TYPES: dict[str, Any] = {state.kind: state for state in (ExactState, SketchState)}


def create_incremental_result(incremental: IncrementalModel, model: Model) -> Result:
    """Return `model` as a result without samples, with the state from which it can be updated."""
    values = {f"state_{name}": value for name, value in encode_fields(incremental.state).items()}
    for stage, moments in incremental.moments.items():
        values |= {f"{stage}_{name}": value for name, value in encode_fields(moments).items()}
    values |= {
        "kind": incremental.state.kind,
        "counts": incremental.has_counts,
        "at": list(incremental.moments),
    }
    return replace(Result.from_model(model), incremental_state=values)


def read_incremental_model(path: Location, model: Model) -> IncrementalModel | None:
    """Return the stored running model of `model`, or None if the result is from a batch fit."""
    reader = ResultReader(path)
    if RUNNING_STATE_KEY not in reader.attributes:
        return None
    with translate_read_errors(path):
        values = dict(reader.attributes[RUNNING_STATE_KEY])
        values |= {
            name: reader.read_array(f"{RUNNING_STATE_KEY}/{name}") for name in values.pop("arrays")
        }

        def select_fields(prefix: str) -> dict[str, Any]:
            names = (name for name in values if name.startswith(f"{prefix}_"))
            return {name.removeprefix(f"{prefix}_"): values[name] for name in names}

        return IncrementalModel(
            **model.get_pipeline_fields(),
            options=DecompositionOptions.parse(reader.attributes["config"]),
            has_counts=values["counts"],
            state=decode_fields(_STATE_TYPES[values["kind"]], select_fields("state")),
            moments={stage: decode_fields(Moments, select_fields(stage)) for stage in values["at"]},
            warnings=tuple(reader.attributes.get("warnings", ())),
        )
