"""No code configures an object by assigning to its attributes from outside its class."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# Assignments that a library's API requires, keyed by module.
LIBRARY_ATTRIBUTES = {
    "anndata_pca": {"adata.var"},
    "base": {"tags.input_tags.sparse", "tags.transformer_tags.preserves_dtype"},
    "checkpoints": {"pickler.fast"},
    "cli": {"warnings.showwarning"},
    "decomposition": {"tags.input_tags.allow_nan"},
    "examples": {"block.data"},
    "flags": {"command.__signature__"},
    "jit": {"compiled._cache"},
    "page": {"environment.filters"},
    "process": {"sys.unraisablehook"},
    "startup": {"spec.loader", "setattr(sys.modules[parent_name], attribute_name, module)"},
    "tls": {"SSLIOStream.close_fd"},
    "usage_errors": {"error.message"},
    "workers": {"_thread_state.is_cancelled"},
    "zarr_chunks": {"numcodecs.blosc.use_threads"},
}
# `state` is the accumulator of a reduction, which `update` may modify in place.
MUTABLE_NAMES = {"self", "state"}
CONSTRUCTOR_CALLS = "cls(", "copy.copy(self)", "super().__new__("


def find_new_instance_names(function):
    """Return the variables to which `function` assigns a new instance of its class."""
    return {
        ast.unparse(node.targets[0])
        for node in ast.walk(function)
        if isinstance(node, ast.Assign) and ast.unparse(node.value).startswith(CONSTRUCTOR_CALLS)
    }


def find_external_assignments(node, mutable_names=MUTABLE_NAMES):
    """Yield the target of each attribute assignment to an object outside `mutable_names`."""
    match node:
        case ast.FunctionDef():
            mutable_names = mutable_names | find_new_instance_names(node)
        case ast.Attribute(value=owner, ctx=ast.Store() | ast.Del()):
            if ast.unparse(owner) not in mutable_names:
                yield ast.unparse(node)
        case ast.Call(func=ast.Name(id="setattr"), args=[owner, *_]):
            if ast.unparse(owner) not in mutable_names:
                yield ast.unparse(node)
    for child in ast.iter_child_nodes(node):
        yield from find_external_assignments(child, mutable_names)


@pytest.mark.parametrize("package", ["dimred_dask", "pipeline"])
def test_source_does_not_assign_attributes_of_other_objects(package):
    paths = sorted((ROOT / package).rglob("*.py"))
    violations = [
        f"{path.relative_to(ROOT)}: {target}"
        for path in paths
        for target in find_external_assignments(ast.parse(path.read_text("utf-8")))
        if target not in LIBRARY_ATTRIBUTES.get(path.stem, ())
    ]
    assert paths
    assert violations == []


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("source.name = name", ["source.name"]),
        ("self.source.count += 1", ["self.source.count"]),
        ("setattr(source, key, 1)", ["setattr(source, key, 1)"]),
        ("self.name = name", []),
        ("def create(cls):\n step = cls()\n step.name = 1", []),
    ],
)
def test_external_assignments_are_detected(code, expected):
    assert list(find_external_assignments(ast.parse(code))) == expected
