import warnings
from pathlib import Path
from typing import Any

import click

from effpath.cli import options
from effpath.cli.command import command

_FILES = {"weights": "weights.pt", "recording": "run.h5", "class_paths": "classes.h5"}


@command()
@click.option(
    "-o",
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    default="effpath-demo",
    show_default=True,
    help="The folder to write to.",
)
@click.option(
    "--against",
    type=click.Choice(["rest", "runner-up", "none"]),
    default="rest",
    show_default=True,
    help="What each digit's class is set against.",
)
@options.device
def demo(out: Path, if_exists: Any, against: str, device: str) -> dict[str, Any]:
    """Train a small CNN on digits, and report on its paths.

    It records one batch with its paths selected by backward hooks, profiles the class paths, writes their
    graphs, and sets clean digits beside attacked ones in a report. It needs no network.

    \b
    Example:
      effpath demo --out effpath-demo
    """
    from effpath.cli.demonstration import Demonstration
    from effpath.cli.digits import NAMES
    from effpath.cli.writing import held_back
    from effpath.report.write import checked_page
    from effpath.sources.models import checked_device

    files, report = {key: out / name for key, name in _FILES.items()}, out / "report.html"
    graphs, place = [out / "graphs" / f"{name}.graphml" for name in NAMES], checked_device(device)
    graphs[0].parent.mkdir(parents=True, exist_ok=True)
    checked_page(report, if_exists)
    with held_back([*files.values(), *graphs], if_exists) as (weights, recording, class_paths, *drafts):
        warnings.filterwarnings("ignore", ".*near tie")  # attacks are meant to be near ties
        steps = Demonstration(place, None if against == "none" else against)
        with steps.write_files(weights, recording, class_paths, drafts) as classes:
            figures = steps.write_report(classes, report, if_exists)
    return {**figures, "graphs": graphs[0].parent, **files, "report": report}
