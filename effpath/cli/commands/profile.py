import os
from pathlib import Path
from typing import Any

import click

from effpath.cli import options
from effpath.cli.figures import show


@click.command()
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
@options.method
@options.model_and_data
@options.as_json
def profile(
    data: Path,
    out: Path,
    if_exists: Any,
    units: Any,
    examples: int,
    as_json: bool,
    **job_options: Any,
) -> None:
    """Count the paths of each class's correctly predicted samples.

    After a kill, the same command resumes. Under torchrun, the processes share the data.

    \b
    Examples:
      effpath profile --model timm:resnet18 --data train --out classes.h5
      torchrun --nproc-per-node 4 -m effpath profile --device cuda \\
        --model timm:resnet50 --data train --out classes.h5
    """
    from effpath.cli.counting import class_paths
    from effpath.cli.job import Job
    from effpath.cli.stored import class_figures
    from effpath.store.files import checked_destination

    if not out.with_name(f"{out.name}.parts").exists():  # with parts, the library decides what can resume
        checked_destination(out, if_exists)
    job = Job(**job_options)
    samples = job.open(data)
    with class_paths(job, samples, job.request(samples), out, if_exists, units, examples) as classes:
        if os.environ.get("RANK", "0") == "0":
            show(class_figures(classes) | {"file": out}, as_json)
