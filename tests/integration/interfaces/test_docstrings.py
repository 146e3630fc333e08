"""The docstrings of the public API, from which the API reference is generated."""

import ast
import doctest
import inspect
import re
from pathlib import Path

import matplotlib
import pytest
from matplotlib import pyplot

import dimred_dask as dr
from dimred_dask.examples import WRITERS

matplotlib.use("agg")


def collect_public_objects():
    """Return the public functions, classes and estimator methods by qualified name."""
    objects = {name: getattr(dr, name) for name in dr.__all__}
    objects |= {f"plot.{name}": getattr(dr.plot, name) for name in dr.plot.__all__}
    objects |= {f"examples.{writer.__name__}": writer for writer in WRITERS.values()}
    for public_class in dr.PCA, dr.RandomProjection, dr.Stream:  # TruncatedSVD has PCA's methods.
        for name, method in inspect.getmembers(public_class, inspect.isroutine):
            if not name.startswith("_") and method.__module__.startswith("dimred_dask"):
                objects[f"{public_class.__name__}.{name}"] = method
    return {
        name: public_object
        for name, public_object in objects.items()
        if callable(public_object) and not is_exception_class(public_object)
    }


def is_exception_class(public_object):
    return inspect.isclass(public_object) and issubclass(public_object, Exception)


def parse_documented_parameters(docstring):
    """Return the names in the Parameters section of a numpydoc docstring, in order."""
    _, *sections = re.split(r"^(\w[\w ]*)\n-{3,}\n", docstring, flags=re.MULTILINE)
    section_by_title = dict(zip(sections[::2], sections[1::2], strict=True))
    entries = re.findall(r"^(\S.*?) : \S", section_by_title.get("Parameters", ""), re.MULTILINE)
    return [name.strip("\\* ") for entry in entries for name in entry.split(",")]


PUBLIC_OBJECTS = collect_public_objects()


@pytest.mark.parametrize("name", PUBLIC_OBJECTS)
def test_docstring_lists_every_parameter(name):
    public_object = PUBLIC_OBJECTS[name]
    expected = [key for key in inspect.signature(public_object).parameters if key != "self"]
    assert parse_documented_parameters(inspect.getdoc(public_object)) == expected


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", PUBLIC_OBJECTS)
def test_docstring_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    docstring = inspect.getdoc(PUBLIC_OBJECTS[name])
    example = doctest.DocTestParser().get_doctest(docstring, {}, name, None, None)
    results = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS).run(example)
    pyplot.close("all")
    assert results.attempted > 0
    assert results.failed == 0


def test_type_checkers_see_every_lazy_export():
    module = ast.parse(Path(dr.__file__).read_text("utf-8"))
    (type_checking_block,) = (node for node in module.body if isinstance(node, ast.If))
    namespace = {"__package__": "dimred_dask"}
    exec(compile(ast.Module(type_checking_block.body), dr.__file__, "exec"), namespace)
    assert [name for name in dr.__all__ if namespace.get(name) is not getattr(dr, name)] == []
