from pathlib import Path
from typing import Any

import click

from effpath.cli import options
from effpath.cli.figures import show


@click.command()
@click.argument("classes", type=options.FILE)
@click.argument("other", type=options.FILE, required=False)
@click.option("--unit", type=options.UNIT, help="What to compare.  [default: synapse; for text, weight]")
@click.option("--layer", metavar="NAME", help="Compare one layer.  [default: all weighted layers]")
@click.option(
    "--measure",
    type=click.Choice(["overlap", "likelihood"]),
    help="How samples are scored against their class.  [default: overlap]",
)
@options.as_json
def compare(
    classes: Path, other: Path | None, unit: Any, layer: str | None, measure: str | None, as_json: bool
) -> None:
    """Compare class with class, or sample with class.

    CLASSES alone gives the Jaccard index of each two classes. If OTHER holds class paths too, each class is
    set against its namesake there. If it holds sample paths or a recording, each sample is scored against
    the class that its path explains.

    \b
    Examples:
      effpath compare classes.h5 --layer conv2
      effpath compare epoch-1.h5 epoch-90.h5 --unit weight
      effpath compare classes.h5 paths.h5 --json
    """
    import effpath
    from effpath.cli import comparisons
    from effpath.cli.stored import finest, found_like, of_rank, opened, ranks_of
    from effpath.core.messages import InputError

    first = opened(classes, "class_paths")
    second = None if other is None else opened(other, "class_paths", "sample_paths", "recording")
    unit = unit or finest(first.units)
    if second is None or isinstance(second, effpath.ClassPaths):
        if measure:
            raise InputError("--measure is for samples. Classes are compared by their Jaccard index.")
        figures = (
            comparisons.class_pairs(first, unit, layer)
            if second is None
            else comparisons.namesakes(first, second, unit, layer)
        )
    else:
        stored = isinstance(second, effpath.SamplePaths)
        paths = of_rank(second, ranks_of(second)[0]) if stored else found_like(second, first.header.origin)
        figures = comparisons.samples(first, paths, unit, layer, measure or "overlap")
    show({"unit": unit, "layer": layer} | figures, as_json)
