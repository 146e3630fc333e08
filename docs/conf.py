"""Sphinx configuration for `make docs`.

The source directory is the repository root, so that relative links between `docs/`, `notebooks/`
and the top-level pages resolve in the same way as on a code host.
"""

from dimred_dask import __version__

project = "dimred-dask"
release = __version__

extensions = ["myst_nb", "numpydoc", "sphinx.ext.autodoc"]

root_doc = "docs/index"
include_patterns = ["docs/*", "notebooks/*.ipynb", "CHANGELOG.md", "CONTRIBUTING.md"]
# Sphinx traverses every directory that is not excluded, and these can be large.
exclude_patterns = [".*", "benchmarks", "build", "demo"]

myst_heading_anchors = 3

nb_execution_mode = "force"
nb_execution_in_temp = True
nb_execution_raise_on_error = True
nb_execution_timeout = 300

# The numpydoc sections already state the types.
autodoc_typehints = "none"
autodoc_member_order = "bysource"
numpydoc_show_class_members = False
default_role = "literal"

html_theme = "furo"
html_title = f"{project} {release}"
html_show_copyright = False


def skip_scikit_learn_member(app, object_type, name, member, skip, options):
    """Skip inherited methods, whose docstrings link to labels in scikit-learn's own manual."""
    module_name = getattr(member, "__module__", None) or ""
    return True if module_name.startswith("sklearn.") else None


def setup(app):
    app.connect("autodoc-skip-member", skip_scikit_learn_member)
