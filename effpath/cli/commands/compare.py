from pathlib import Path
from typing import Any

import click

from effpath.cli import options
from effpath.cli.command import command


@command()
@click.argument("first", type=options.FILE)
@click.argument("other", type=options.FILE, required=False)
@click.option("--unit", type=options.UNIT, help="What to compare.  [default: synapse; for text, weight]")
@click.option(
    "--layer",
    "layers",
    metavar="NAME",
    multiple=True,
    help="Only this layer. Repeatable.  [default: all weighted layers]",
)
@click.option(
    "--measure",
    type=click.Choice(["overlap", "likelihood"]),
    help="How samples are scored against their class.  [default: overlap]",
)
def compare(
    first: Path, other: Path | None, unit: Any, layers: tuple[str, ...], measure: Any
) -> dict[str, Any]:
    """Compare classes, samples with their class, or two checkpoints.

    Class paths alone give the Jaccard index of each two classes, beside its noise floor. With other class
    paths, each class is set against its namesake. With sample paths or a recording, each sample is scored
    against the class that its path explains. Two checkpoints' paths of the same samples give the first layer
    at which the models part.

    \b
    Examples:
      effpath compare classes.h5 --layer conv2
      effpath compare classes.h5 paths.h5 --json
      effpath compare epoch-1.h5 epoch-90.h5 --unit weight
    """
    import effpath
    from effpath.cli.job import opened
    from effpath.explaining.explainer import Explainer
    from effpath.explaining.samples import origin_of
    from effpath.paths.ranks import of_rank

    one = opened(first, "class_paths", "sample_paths")
    two: Any = other and opened(other, "class_paths", "sample_paths", "recording")
    if isinstance(two, effpath.Run):
        (two,) = Explainer.of(None, two, origin_of(one)).paths(two)
    one, two = (of_rank(each) if isinstance(each, effpath.SamplePaths) else each for each in (one, two))
    found = effpath.compare(one, two, unit=unit, layers=layers or None, measure=measure)
    figures = {
        "unit": found.unit,
        "layer": layers[0] if len(layers) == 1 else layers or None,
        f"mean_{found.measure}": found.mean,
        "first_layer": found.first_layer,
        "verdict": found.verdict,
    }
    return figures | {name: table.to_dict("records") for name, table in found.tables.items()}
