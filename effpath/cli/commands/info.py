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
    from effpath.cli.stored import kind_of, opened
    from effpath.cli.summaries import SUMMARIES

    kind, content = kind_of(file), opened(file)
    return {"kind": kind.replace("_", " "), "bytes": file.stat().st_size} | SUMMARIES[kind](content)
