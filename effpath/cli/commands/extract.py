from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from effpath.cli import options
from effpath.cli.figures import show


@click.command()
@options.data("The samples: {}; or a recording.")
@options.out("The HDF5 file to write.")
@click.option(
    "--rank",
    "ranks",
    type=options.COUNT,
    metavar="N",
    multiple=True,
    help="1 for the predicted class, 2 for the runner-up. Repeatable.  [default: 1]",
)
@click.option("--target", metavar="CLASS", help="Explain this class, by name or index, in place of a rank.")
@options.method
@options.model_and_data
@options.as_json
def extract(
    data: Path,
    out: Path,
    if_exists: str,
    ranks: tuple[int, ...],
    target: str | None,
    theta: float | None,
    last_layers: int | None,
    as_json: bool,
    **model_and_data: Any,
) -> None:
    """Write each sample's effective path to HDF5.

    \b
    Examples:
      effpath extract --model timm:resnet18 --data photos \\
        --rank 1 --rank 2 --out paths.h5
      effpath extract --data run.h5 --theta 0.9 --out paths.h5
    """
    from effpath.cli.accuracy import Accuracy
    from effpath.cli.data.labels import find_class
    from effpath.cli.job import Job
    from effpath.cli.messages import InputError
    from effpath.paths.sample import SamplePaths
    from effpath.paths.sample_files import save_paths
    from effpath.store.files import checked_destination

    checked_destination(out, if_exists)
    if ranks and target is not None:
        raise InputError("--rank and --target each name the class to explain. Give one of them.")
    job, select = Job(**model_and_data), options.selection(theta, last_layers)
    if isinstance(samples := job.open(data), SamplePaths):
        raise InputError(f"{data} holds paths already. Give --data samples or a recording.")
    if target is None or target.isdecimal():
        index = None if target is None else int(target)
    else:
        index = find_class(target, samples.class_names or ())
    accuracy = Accuracy()
    sizes: list[int] = []

    def parts() -> Iterator[SamplePaths]:
        for found in job.paths(samples, select, sorted(set(ranks or [1])), index):
            accuracy.add_paths(found[0])
            sizes.extend(path.size() for paths in found for path in paths)
            yield from found

    save_paths(parts(), out, if_exists)
    figures = {"paths": len(sizes), "mean_synapses": sum(sizes) / len(sizes), "file": out}
    show(accuracy.checked() | figures, as_json)
