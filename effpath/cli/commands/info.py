from pathlib import Path

import click

from effpath.cli import options
from effpath.cli.figures import show


@click.command()
@click.argument("file", type=options.FILE)
@options.as_json
def info(file: Path, as_json: bool) -> None:
    """Say what one of effpath's HDF5 files holds.

    \b
    Example:
      effpath info classes.h5
    """
    from effpath.cli.stored import kind_of, opened
    from effpath.cli.summaries import SUMMARIES

    kind, content = kind_of(file), opened(file)
    show({"kind": kind.replace("_", " "), "bytes": file.stat().st_size} | SUMMARIES[kind](content), as_json)
