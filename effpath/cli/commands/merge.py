from pathlib import Path
from typing import Any

import click

from effpath.cli import options
from effpath.cli.command import command
from effpath.core.messages import InputError


@command(absorbed="files")
@click.argument("files", type=options.FILE, nargs=-1, required=True)
@options.out("The HDF5 file to write.")
def merge(files: tuple[Path, ...], out: Path, if_exists: Any) -> dict[str, Any]:
    """Add up class paths from separate jobs.

    The jobs must have had the same weights and settings.

    \b
    Example:
      effpath merge shard-*.h5 --out classes.h5
    """
    from effpath.analysis.summaries import class_figures
    from effpath.cli.job import opened
    from effpath.paths.merging import merge_into

    if twice := next(
        (file for place, file in enumerate(files) if any(map(file.samefile, files[:place]))), None
    ):
        raise InputError(f"{twice} is given twice, so its samples would count twice. Give it once.")
    merge_into(out, [opened(file, "class_paths") for file in files], if_exists)
    return class_figures(opened(out)) | {"file": out}
