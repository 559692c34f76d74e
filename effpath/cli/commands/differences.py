from pathlib import Path
from typing import Any

import click

from effpath.cli import options
from effpath.cli.command import command
from effpath.core.messages import InputError


@command()
@click.argument("first", type=options.FILE_OR_FOLDER)
@click.argument("second", type=options.FILE_OR_FOLDER, required=False)
@click.option(
    "--split",
    metavar="FILE|wrong",
    help="Set the samples that FILE lists, or the wrong ones, against the others.",
)
@click.option("--paired", is_flag=True, help="The two sets are the same samples, in the same order.")
@options.table("Write the whole table here.")
@options.comparing
@options.method
@options.model_and_data
def differences(
    first: Path,
    second: Path | None,
    split: str | None,
    paired: bool,
    table: Path | None,
    if_exists: str,
    classes: tuple[str, ...],
    circuits: bool,
    reference: Path | None,
    unit: Any,
    layers: tuple[str, ...],
    **given: Any,
) -> dict[str, Any]:
    """Rank the channels, heads or weights that set two groups apart.

    FIRST and SECOND are samples in any form of --data, sample paths or circuits. Give the suspect group
    first: with --circuits, the means of SECOND stand in for the units.

    \b
    Examples:
      effpath differences marked clean --model timm:resnet18 --circuits \\
        --csv units.csv
      effpath differences paths.h5 --split wrong
      effpath differences epoch-1.h5 epoch-90.h5 --paired
    """
    import effpath
    from effpath.cli import groups
    from effpath.cli.job import Job
    from effpath.cli.writing import write_table

    if bool(second) == bool(split):
        raise InputError("Give a second set of samples, or --split to divide the first, and not both.")
    if paired and (split or classes):
        raise InputError("--paired takes two whole sets. Leave out --split and --class.")
    sets = groups.explained(Job(**given), [first, second] if second else [first], circuits, reference)
    one, other = groups.split(sets[0], split) if split else sets
    one, other = groups.of_classes(one, classes), groups.of_classes(other, classes)
    found = effpath.differences(one, other, unit=unit, layers=list(layers) or None, paired=paired)
    write_table(found, table, if_exists)
    values = "mean effects, to first order" if isinstance(one, effpath.Circuits) else "shares of the paths"
    figures = {"first": len(one), "second": len(other), "values": values, "compared": len(found)}
    figures["notes"] = " ".join(found.attrs.get("notes", ())) or None
    return figures | {"significant": (found["p"] < 0.05).sum(), "csv": table, "units": found}
