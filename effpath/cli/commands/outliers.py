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
    target: str | None,
    circuits: bool,
    unit: Any,
    layers: tuple[str, ...],
    **job_options: Any,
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
    from effpath.cli import groups
    from effpath.cli.job import Job
    from effpath.cli.writing import write_csv

    (found,) = groups.explained(Job(**job_options), [data], circuits=circuits, target=target)
    found = groups.of_classes(found, classes)
    compared: dict[str, Any] = {"layers": list(layers) or None} | ({"unit": unit} if unit else {})
    columns = {"unlikeness": effpath.outliers(found, **compared)}
    if count:
        columns["cluster"] = effpath.clusters(found, count=count, **compared)
    rows = groups.sample_rows(found, columns, by="unlikeness")[:top]
    if table:
        write_csv(rows, rows[0], table, if_exists)
    return {"compared": len(found), "csv": table, "samples": rows}
