from pathlib import Path
from typing import Any

import click

from effpath.cli import options
from effpath.cli.command import command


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
    target: str | None,
    circuits: bool,
    unit: Any,
    layers: tuple[str, ...],
    **job_options: Any,
) -> dict[str, Any]:
    """Rank the channels, heads or weights that set two groups apart.

    FIRST and SECOND are samples in any form of --data, sample paths or circuits.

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
    from effpath.cli.writing import write_csv
    from effpath.core.messages import InputError

    if bool(second) == bool(split):
        raise InputError("Give a second set of samples, or --split to divide the first, and not both.")
    if paired and (split or classes):
        raise InputError("--paired takes two whole sets. Leave out --split and --class.")
    files = [first, second] if second else [first]
    sets = groups.explained(Job(**job_options), files, circuits=circuits, target=target)
    sets = [groups.of_classes(each, classes) for each in sets]
    one, other = groups.split(sets[0], split) if split else sets
    found = effpath.differences(one, other, unit=unit, layers=list(layers) or None, paired=paired)
    rows = found.to_dict("records")
    if table:
        write_csv(rows, found.columns, table, if_exists)
    figures = {
        "first": len(one),
        "second": len(other),
        "values": groups.values_of(one),
        "compared": len(rows),
    }
    return figures | {"significant": (found["p"] < 0.05).sum(), "csv": table, "units": rows}
