from pathlib import Path
from typing import Any

import click

from effpath.cli import options
from effpath.cli.command import command


@command()
@click.argument("files", type=options.FILE, nargs=-1, required=True)
@options.out("The HDF5 file to write.")
def merge(files: tuple[Path, ...], out: Path, if_exists: Any) -> dict[str, Any]:
    """Add up class paths from separate jobs.

    The jobs must have had the same weights and settings.

    \b
    Example:
      effpath merge shard-*.h5 --out classes.h5
    """
    from effpath.cli.merging import merge_into
    from effpath.cli.stored import class_figures, opened
    from effpath.core.messages import InputError

    resolved = [file.resolve() for file in files]
    if twice := next((file for file in files if resolved.count(file.resolve()) > 1), None):
        raise InputError(f"{twice} is given twice, so its samples would count twice. Give it once.")
    merge_into(out, [opened(file, "class_paths") for file in files], if_exists)
    return class_figures(opened(out)) | {"file": out}
