from pathlib import Path
from typing import Any

import click

from effpath.cli import options
from effpath.cli.command import command


@command(beside=lambda out, _: [Path(f"{out}.parts")])
@options.data("Labelled samples: {}; a recording; or sample paths.")
@options.out("The HDF5 file to write.")
@click.option(
    "--unit",
    "units",
    type=options.UNIT,
    multiple=True,
    help="What to count. Repeatable.  [default: all; for text, weight and channel]",
)
@options.examples
@options.stand_ins
@options.method
@options.model_and_data
def profile(
    data: Path,
    out: Path,
    if_exists: Any,
    units: Any,
    examples: int,
    reference: Any,
    baseline: Any,
    **given: Any,
) -> dict[str, Any]:
    """Count the paths of each class's correctly predicted samples.

    After a kill, the same command resumes. Under torchrun, the processes share the data.

    \b
    Examples:
      effpath profile --model timm:resnet18 --data train --out classes.h5
      torchrun --nproc-per-node 4 -m effpath profile --device cuda \\
        --model timm:resnet50 --data train --out classes.h5
    """
    from effpath.analysis.summaries import class_figures
    from effpath.cli.job import Job

    job = Job(**given)
    explainer = job.path_finder(samples := job.open(data), reference, baseline)
    with explainer.class_paths(samples, units, examples=examples, out=out, if_exists=if_exists) as classes:
        return class_figures(classes) | {"file": out}
