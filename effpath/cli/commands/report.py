from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from effpath.cli import options
from effpath.cli.command import command
from effpath.core.messages import InputError


def _beside(out: Path, given: Mapping[str, Any]) -> list[Path]:
    from effpath.report.write import files_of_numbers

    counted = [] if given["counted"] else [".classes.h5", ".classes.unfinished.h5"]
    return files_of_numbers(out) + list(map(out.with_suffix, counted))


@command(beside=_beside)
@options.data("The samples: {}; a recording; or sample paths.", required=False)
@options.out("The HTML file to write. Its numbers go in NAME_numbers beside it.")
@click.option("--classes", "counted", type=options.FILE, help="Class paths.  [default: those of --data]")
@click.option(
    "--other", type=options.FILE_OR_FOLDER, help="A second set, such as attacks, in any form of --data."
)
@click.option(
    "--checkpoint",
    type=options.FILE_OR_FOLDER,
    help="Other weights for --model, or their sample paths of --data: shows where the two models part.",
)
@click.option("--detector", type=options.FILE, help="A saved detector, for ROC curves between the two sets.")
@click.option(
    "--samples",
    "most",
    type=options.COUNT,
    metavar="N",
    help="Score N of the model's samples one by one.  [default: up to 5,000, and 2 GiB of paths]",
)
@click.option("--title", help="The report's heading.")
@click.option("--brief", is_flag=True, help="Leave out circuits, examples, outliers and differences.")
@options.target
@options.stand_ins
@options.method
@options.model_and_data
def report(
    data: Path | None,
    out: Path,
    if_exists: Any,
    counted: Path | None,
    other: Path | None,
    checkpoint: Path | None,
    detector: Path | None,
    most: int | None,
    title: str | None,
    brief: bool,
    reference: Path | None,
    baseline: Path | None,
    **given: Any,
) -> dict[str, Any]:
    """Write a report on what the model saw, as one HTML file.

    Without --classes it profiles --data first, and keeps the class paths beside the report. Paths are
    found --against rest, unless the option or stored paths say otherwise.

    \b
    Examples:
      effpath report --model timm:resnet18 --data photos --out report.html
      effpath report --model net.py:build --weights net.pt --data test.npz \\
        --out report.html
      effpath report --classes classes.h5 --data clean.h5 --other attacked.h5 \\
        --out report.html
    """
    import effpath
    from effpath.analysis.summaries import class_figures
    from effpath.cli.job import Job, opened
    from effpath.cli.writing import held_back
    from effpath.explaining.samples import with_any_labels
    from effpath.paths.ranks import sample_count
    from effpath.report.write import checked_page

    if not data and (other or checkpoint or not counted):
        raise InputError("Give --data, with --model unless it is an HDF5 file; or --classes on its own.")
    checked_page(out, if_exists)
    job, kept = Job(**given), counted or out.with_suffix(".classes.h5")
    classes: Any = counted and opened(counted, "class_paths")
    fitted: Any = detector and opened(detector, "detector")
    if counted or detector:
        job.follow(classes if counted else fitted.classes)
    with held_back([] if counted else [kept], if_exists) as drafts:
        found = effpath.explain(
            data=data and job.data_or_file(data),
            other=other and with_any_labels(job.data_or_file, other),
            checkpoint=checkpoint and job.checkpoint(checkpoint),
            reference=job.stand_ins(reference),
            baseline=job.stand_ins(baseline),
            model=vars(job).get("model"),  # loaded only if some data needed it
            classes=classes,
            classes_out=drafts[0] if drafts else None,
            detector=fitted,
            samples=most,
            title=title,
            brief=brief,
            **job.asked,
        )
        assert found.classes is not None
        with found.classes:
            found.save(out, if_exists=if_exists)
            figures = class_figures(found.classes) | ({} if counted or found.labelled else {"accuracy": None})
    scored = {
        "samples_scored": sample_count(found.content.paths) if data else 0,
        "method": found.method,
        "verdict": found.verdict,
    }
    return figures | scored | {"class_paths": kept, "report": out}
