from pathlib import Path
from typing import Any

import click

from effpath.cli import options
from effpath.cli.command import command


@command()
@options.data("The samples: {}; a recording; sample paths; or circuits.")
@click.option(
    "--clusters", "count", type=click.IntRange(min=2), metavar="N", help="Also divide each class in N."
)
@click.option("--top", type=options.COUNT, metavar="N", help="List only the N most unlike their class.")
@options.table("Write the list here.")
@options.comparing
@options.method
@options.model_and_data
def outliers(
    data: Path,
    count: int | None,
    top: int | None,
    table: Path | None,
    if_exists: str,
    classes: tuple[str, ...],
    circuits: bool,
    reference: Path | None,
    unit: Any,
    layers: tuple[str, ...],
    **given: Any,
) -> dict[str, Any]:
    """List the samples that are least like the others of their class.

    It needs no trusted data. To look for poison or wrong labels, give --target label.

    \b
    Examples:
      effpath outliers --model net.py:build --weights net.pt --data train.npz \\
        --target label --top 100 --csv suspects.csv
      effpath outliers --data circuits.h5 --class truck --clusters 2
    """
    import effpath
    from effpath.analysis.summaries import sample_table
    from effpath.cli import groups
    from effpath.cli.job import Job
    from effpath.cli.writing import write_table

    found = groups.of_classes(groups.explained(Job(**given), [data], circuits, reference)[0], classes)
    compared: dict[str, Any] = {"layers": list(layers) or None} | ({"unit": unit} if unit else {})
    rows = sample_table(found).assign(unlikeness=effpath.outliers(found, **compared))
    if count:
        rows["cluster"] = effpath.clusters(found, count=count, **compared)
    rows = rows.sort_values("unlikeness", ascending=False, kind="stable")[:top]
    write_table(rows, table, if_exists)
    return {"compared": len(found), "csv": table, "samples": rows}
