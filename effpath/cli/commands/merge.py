from pathlib import Path

import click

from effpath.cli import options
from effpath.cli.figures import show


@click.command()
@click.argument("files", type=options.FILE, nargs=-1, required=True)
@options.out("The HDF5 file to write.")
@options.as_json
def merge(files: tuple[Path, ...], out: Path, if_exists: str, as_json: bool) -> None:
    """Add up class paths from separate jobs.

    The jobs must have had the same weights and settings.

    \b
    Example:
      effpath merge shard-*.h5 --out classes.h5
    """
    from effpath.cli.messages import InputError, note
    from effpath.cli.stored import class_figures, opened

    resolved = [file.resolve() for file in files]
    if twice := next((file for file in files if resolved.count(file.resolve()) > 1), None):
        raise InputError(f"{twice} is given twice, so its samples would count twice. Give it once.")
    first, *others = (opened(file, "class_paths") for file in files)
    note(f"Merging {len(files)} files.")
    with first.merge(*others, out=out, if_exists=if_exists) as classes:
        show(class_figures(classes) | {"file": out}, as_json)
