from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from effpath.cli import options
from effpath.cli.command import command
from effpath.core.messages import InputError


@command()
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
@options.target
@options.positions
@options.stand_ins
@options.method
@options.model_and_data
def extract(
    data: Path, out: Path, if_exists: str, ranks: tuple[int, ...], reference: Any, baseline: Any, **given: Any
) -> dict[str, Any]:
    """Write each sample's effective path to HDF5.

    \b
    Examples:
      effpath extract --model timm:resnet18 --data photos \\
        --against rest --out paths.h5
      effpath extract --model hf:gpt2 --data prompts.csv --select relevance \\
        --reference texts.csv --against rest --synapses all --out paths.h5
      effpath extract --data run.h5 --theta 0.9 --out paths.h5
    """
    from effpath.analysis.accuracy import Accuracy
    from effpath.cli.job import Job
    from effpath.paths.sample import SamplePaths
    from effpath.paths.sample_files import save_batches
    from effpath.walk.path_warnings import PathWarnings

    if ranks and given["target"] is not None:
        raise InputError("--rank and --target each name the class to explain. Give one of them.")
    job = Job(**given)
    if isinstance(samples := job.open(data), SamplePaths):
        raise InputError(f"{data} holds paths already. Give --data samples or a recording.")
    accuracy, doubts = Accuracy(), PathWarnings()
    sizes: list[int] = []
    explained: set[int] = set()

    def batches() -> Iterator[Any]:
        for found in job.path_finder(samples, reference, baseline).stream(
            samples, sorted(set(ranks)) or None
        ):
            accuracy.add_paths(found[0])
            explained.update(found[0].column("number").tolist())
            sizes.extend(path.size(unit="synapse") for paths in found for path in paths)
            for batch in (batch for paths in found for batch in paths.batches):
                doubts.note(batch)
                yield batch
        if not sizes:
            raise InputError("No sample has a label that is predicted, so there is no path. Give --target.")

    save_batches(batches(), out, if_exists)
    doubts.warn()
    figures = {"samples": len(explained), "accuracy": accuracy.checked(), "paths": len(sizes)}
    return figures | {"mean_synapses": sum(sizes) / len(sizes), "file": out}
