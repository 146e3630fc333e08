"""The solvers by name."""

from collections.abc import Mapping
from typing import Any

from ..errors import InputError
from ..settings import parse_choice
from .block_qr import BlockQrSolver
from .gram import GramSolver
from .krylov import KrylovSolver
from .randomized import RandomizedSolver
from .sampled_gram import SampledGramSolver
from .single_pass import SinglePassSolver
from .solver import Solver
from .tsqr import TsqrSolver

AUTO = "auto"
SOLVERS: dict[str, type[Solver]] = {
    solver_type.name: solver_type
    for solver_type in (
        GramSolver,
        TsqrSolver,
        BlockQrSolver,
        KrylovSolver,
        RandomizedSolver,
        SinglePassSolver,
        SampledGramSolver,
    )
}


def parse_solver(method: Any) -> Solver | None:
    """Return the solver for a name, or for a mapping of `name` and options; None for "auto"."""
    if method is None or isinstance(method, Solver):
        return method
    options = dict(method) if isinstance(method, Mapping) else {"name": method}
    name = options.pop("name", None)
    if name is None:
        raise InputError("the method mapping has no key 'name'. Add one, as in {name: krylov}")
    if str(name).lower() != AUTO:
        return parse_choice("method", name, options, SOLVERS, extra_names=[AUTO])
    if options:
        raise InputError(f"method 'auto' accepts no options, got {', '.join(map(str, options))}")
    return None


def serialize_solver(solver: Solver | None) -> Any:
    """Return the value of `method` from which `parse_solver` restores `solver`."""
    if solver is None:
        return AUTO
    options = dict(solver)
    return {"name": solver.name, **options} if options else solver.name
