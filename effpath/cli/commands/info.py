from pathlib import Path
from typing import Any

import click

from effpath.cli import options
from effpath.cli.command import command


@command()
@click.argument("file", type=options.FILE)
def info(file: Path) -> dict[str, Any]:
    """Say what one of effpath's HDF5 files holds.

    \b
    Example:
      effpath info classes.h5
    """
    from effpath.analysis.summaries import SUMMARIES
    from effpath.cli.job import opened
    from effpath.explaining.samples import kind_of

    kind, content = kind_of(file), opened(file)
    return {"kind": kind.replace("_", " "), "bytes": file.stat().st_size} | SUMMARIES[kind](content)
