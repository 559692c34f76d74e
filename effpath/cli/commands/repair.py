from pathlib import Path
from typing import Any

import click

from effpath.cli import options
from effpath.cli.command import command
from effpath.core.messages import InputError


def _units(_: click.Context, __: click.Parameter, texts: tuple[str, ...]) -> list[tuple[str, int]]:
    parts = [text.rpartition(":") for text in texts]
    if not all(layer and index.isdecimal() for layer, _, index in parts):
        raise click.BadParameter("write LAYER:INDEX, as in conv2:7.")
    return [(layer, int(index)) for layer, _, index in parts]


@command()
@options.data("Clean samples, to measure the cost on: {}.")
@options.out("The file for the new weights.")
@click.option(
    "--units", "listed", type=options.FILE, help="A CSV table of units, as from effpath differences."
)
@click.option("--top", type=options.COUNT, metavar="N", help="Take the first N of that table.")
@click.option(
    "--off", "named", metavar="LAYER:INDEX", multiple=True, callback=_units, help="This unit. Repeatable."
)
@options.reference("Hold units at their means over these samples, not at zero.")
@click.option("--other", type=options.FILE_OR_FOLDER, help="More samples to measure on, such as marked ones.")
@click.option(
    "--undo",
    metavar="CLASS",
    help="Try the units, and take only the few without which --other no longer gets this class.",
)
@options.model_and_data
def repair(
    data: Path,
    out: Path,
    if_exists: str,
    listed: Path | None,
    top: int | None,
    named: list[tuple[str, int]],
    reference: Path | None,
    other: Path | None,
    undo: str | None,
    **given: Any,
) -> dict[str, Any]:
    """Switch chosen channels or heads off, and save the weights.

    \b
    Example:
      effpath repair --model net.py:build --weights net.pt --data clean.npz \\
        --units units.csv --top 60 --other marked.npz --undo 7 --out repaired.pt
    """
    import pandas as pd

    import effpath
    from effpath.cli.job import Job
    from effpath.cli.lists import listed_units
    from effpath.cli.writing import write_weights
    from effpath.explaining.editing import cost, undoing

    candidates = dict.fromkeys([*(listed_units(listed)[:top] if listed else ()), *named])
    if not candidates or (top and not listed):
        raise InputError("Name the units to switch off, with --units and --top, or with --off.")
    if undo is not None and not other:
        raise InputError("--undo needs --other: samples that bear the trigger.")
    job, units = Job(**given), pd.DataFrame(list(candidates), columns=["layer", "unit"])
    samples, others = job.data(data), other and job.data(other)
    explainer = job.explainer(samples, reference=job.stand_ins(reference)).with_means()
    if undo is not None and others:
        units = undoing(explainer, samples, others, undo, units)
    edited = effpath.switch_off(job.model.module, samples, units, reference=explainer.reference)
    figures = {"switched_off": [f"{layer}:{index}" for layer, index in zip(units["layer"], units["unit"])]}
    figures |= cost(explainer, edited, samples)
    if others:
        figures |= {f"other_{key}": value for key, value in cost(explainer, edited, others).items()}
    write_weights(edited, out, if_exists)
    return figures | {"file": out}
