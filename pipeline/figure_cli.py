"""The commands `dimred plot` and `dimred report`."""

from typing import Annotated, Any

from typer import Argument, Option

from .startup import optimize_imports

_Result = Annotated[str, Argument(metavar="RESULT.zarr", help="A result, or a stream.")]
_Marker = Annotated[
    str | None, Option(metavar="COLUMN", help="The sample annotation that selects marker shapes.")
]
_Label = Annotated[
    str | None,
    Option(
        metavar="name|COLUMN",
        help="Write the samples' names or this annotation beside them. With more than 60 samples, "
        "each group is labeled once, or else only the outermost samples are.",
    ),
]
_LabelSamples = Annotated[
    list[str] | None, Option(metavar="NAME", help="Label only this sample. Repeatable.")
]
_Palette = Annotated[
    str | None,
    Option(metavar="COLORS", help="A colormap such as Set2; or red,blue; or WT=black,KO=red."),
]
_Reference = Annotated[
    str | None,
    Option(metavar="MODEL.zarr", help="Draw projected samples over the samples of this result."),
]
_Categorical = Annotated[
    list[str] | None,
    Option(metavar="COLUMN", help="Treat this annotation as categorical. Repeatable."),
]
_Numeric = Annotated[
    list[str] | None, Option(metavar="COLUMN", help="Treat this annotation as numeric. Repeatable.")
]


def plot(
    result: _Result,
    output: Annotated[
        str, Option("-o", "--output", metavar="FIGURE", help="A .pdf, .svg or .png path or URL.")
    ],
    *,
    kind: Annotated[
        str,
        Option(
            metavar="NAME",
            help="scores, pairs, scree, loadings, associations, genome, convergence or drift.",
        ),
    ] = "scores",
    components: Annotated[
        str | None,
        Option(metavar="I,J", help="The components of scores, pairs or associations, from 1."),
    ] = None,
    component: Annotated[
        int | None, Option(metavar="I", help="The component of loadings or genome.")
    ] = None,
    top: Annotated[
        int | None, Option(metavar="N", help="The number of rows of loadings or associations.")
    ] = None,
    color: Annotated[
        str | None, Option(metavar="COLUMN", help="The sample annotation to color by.")
    ] = None,
    marker: _Marker = None,
    label: _Label = None,
    label_samples: _LabelSamples = None,
    palette: _Palette = None,
    reference: _Reference = None,
    legend: Annotated[
        bool | None, Option("--legend/--no-legend", help="Whether to draw the legend.")
    ] = None,
    categorical: _Categorical = None,
    numeric: _Numeric = None,
    width: Annotated[float | None, Option(metavar="INCHES", help="The figure's width.")] = None,
    height: Annotated[float | None, Option(metavar="INCHES", help="The figure's height.")] = None,
    dpi: Annotated[float, Option(metavar="N", help="The resolution in pixels per inch.")] = 300,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an existing figure.")] = False,
) -> None:
    """Draw one plot of a result, as a figure for a publication."""
    _run_task("plot", locals())


def report(
    result: _Result,
    output: Annotated[
        str, Option("-o", "--output", metavar="REPORT.html", help="The output path or URL.")
    ],
    *,
    color: Annotated[
        str | None,
        Option(
            metavar="COLUMN",
            help="The sample annotation to color by.  "
            "[default: the one most associated with the scores]",
        ),
    ] = None,
    marker: _Marker = None,
    label: _Label = None,
    label_samples: _LabelSamples = None,
    palette: _Palette = None,
    reference: _Reference = None,
    categorical: _Categorical = None,
    numeric: _Numeric = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an existing report.")] = False,
) -> None:
    """Write an HTML report with the plots, recipe, accuracy and resource usage of a result."""
    _run_task("report", locals())


def _run_task(task: str, arguments: dict[str, Any]) -> None:
    raw_config = {name: value for name, value in arguments.items() if value is not None}
    with optimize_imports():
        from . import config, runner

    print(runner.run_job(config.parse_job(raw_config | {"task": task})))
