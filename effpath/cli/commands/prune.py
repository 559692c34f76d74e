from pathlib import Path
from typing import Any

import click

from effpath.cli import options
from effpath.cli.command import command
from effpath.core.messages import InputError, warn


@command()
@options.data("Labelled samples: {}.")
@options.out("The file for the new weights.")
@click.option("--keep", metavar="CLASS", multiple=True, help="A class to keep. Repeatable.  [default: all]")
@click.option(
    "--share",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    required=True,
    help="The share of the units to switch off.",
)
@click.option(
    "--classes",
    "stored",
    type=options.FILE,
    help="Class paths or circuits to rank by.  [default: circuits of --data]",
)
@options.reference("Hold units at their means over these samples, not at zero.")
@click.option("--unit", type=click.Choice(["channel", "head"]), help="Only channels, or only heads.")
@click.option("--layer", "layers", metavar="NAME", multiple=True, help="Only this layer. Repeatable.")
@options.table("Write every unit's importance here.")
@options.model_and_data
def prune(
    data: Path,
    out: Path,
    if_exists: str,
    keep: tuple[str, ...],
    share: float,
    stored: Path | None,
    reference: Path | None,
    unit: Any,
    layers: tuple[str, ...],
    table: Path | None,
    **given: Any,
) -> dict[str, Any]:
    """Switch off the channels and heads that some classes need least.

    The weights keep their shapes. The printed accuracy is that of choosing among the kept classes.

    \b
    Example:
      effpath prune --model net.py:build --weights net.pt --data train.npz \\
        --keep cat --keep dog --share 0.3 --out pruned.pt
    """
    import effpath
    from effpath.cli.job import Job, opened
    from effpath.cli.writing import write_table, write_weights
    from effpath.explaining.editing import check_ranked_for, cost
    from effpath.paths.ranks import of_rank
    from effpath.sources.data.labels import find_class

    job = Job(**given)
    samples = job.data(data)
    if not samples.labelled or samples.task != "classification":
        raise InputError(
            "prune needs one class for each sample. Sort pictures into folders, or give --labels."
        )
    kept = list(dict.fromkeys(find_class(text, samples.class_names) for text in keep))
    if not len((samples := samples.of_class(*kept) if kept else samples).samples):
        raise InputError(f"{data} has no sample of the classes to keep.")
    explainer = job.explainer(samples, usual="rest", reference=job.stand_ins(reference)).with_means()
    if stored:
        found = opened(stored, "class_paths", "sample_paths", "circuits")
        found = of_rank(found) if isinstance(found, effpath.SamplePaths) else found
        check_ranked_for(job.model, found)
    else:
        found = explainer.circuits(samples, target="label", edges=False)
    ranking = effpath.importance(found, kept or None, unit=unit, layers=list(layers) or None)
    least = ranking.tail(round(share * len(ranking)))
    least.attrs = {}  # the units take the stand-ins of --reference, and not those that ranked them
    if not len(least):
        warn(f"--share {share} of {len(ranking):,} units is none, so the weights stay as they are.")
    edited = effpath.switch_off(job.model.module, samples, least, reference=explainer.reference)
    figures = {"units": len(ranking), "switched_off": len(least)} | cost(explainer, edited, samples, kept)
    write_weights(edited, out, if_exists)
    write_table(ranking, table, if_exists)
    return figures | {"csv": table, "file": out}
