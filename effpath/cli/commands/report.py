from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click

from effpath.cli import options
from effpath.cli.command import command


def _beside(given: Mapping[str, Any]) -> list[Path]:
    ends = ["_numbers"] if given["counted"] else ["_numbers", ".classes.h5", ".classes.unfinished.h5"]
    return [given["out"].with_name(given["out"].stem + end) for end in ends]


@command(beside=_beside)
@options.data("The samples: {}; a recording; or sample paths.", required=False)
@options.out("The HTML file to write. Its numbers go in NAME_numbers beside it.")
@click.option("--classes", "counted", type=options.FILE, help="Class paths.  [default: those of --data]")
@click.option(
    "--other", type=options.FILE_OR_FOLDER, help="A second set, such as attacks, in any form of --data."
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
@options.method
@options.model_and_data
def report(
    data: Path | None,
    out: Path,
    if_exists: Any,
    counted: Path | None,
    other: Path | None,
    detector: Path | None,
    most: int | None,
    title: str | None,
    brief: bool,
    **job_options: Any,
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
    from effpath.cli import reporting
    from effpath.cli.counting import can_count
    from effpath.cli.job import Job
    from effpath.cli.stored import class_figures, opened, sample_count
    from effpath.cli.writing import held_back
    from effpath.core.messages import InputError, note
    from effpath.report.write import checked_destinations

    if not data and (other or not counted):
        raise InputError("Give --data, with --model unless it is an HDF5 file; or --classes on its own.")
    checked_destinations(out, if_exists)
    kept = counted or out.with_suffix(".classes.h5")
    with held_back([] if counted else [kept], if_exists) as drafts, ExitStack() as files:
        job = Job(**job_options)
        fitted: Any = opened(detector, "detector") if detector else None
        if fitted and fitted.reference is not None:
            raise InputError(
                f"A report scores paths alone, and {detector} has a reference. Leave out --detector, and "
                "score the samples with effpath detect."
            )
        classes: Any = opened(counted, "class_paths") if counted else None
        if counted or fitted:
            job.follow(classes if counted else fitted.classes)
        samples = job.open(data) if data else None
        others = job.open_any(other) if other else None
        stored = [each for each in (samples, others) if isinstance(each, effpath.SamplePaths)]
        if stored and not (counted or fitted):
            job.follow(stored[0])

        content: dict[str, Any] = {}
        by_prediction = not counted and not can_count(samples, job.request(samples))
        if data:
            found = reporting.scored(job, samples, most)
            content |= {"paths": found.paths, "runner_up": found.runner_up}
            content["data"] = reporting.describe(data, samples, found, by_prediction=by_prediction)
            if counted:
                reporting.check_accuracy(found.paths)
            else:
                classes = files.enter_context(reporting.class_paths(job, samples, found, drafts[0], brief))
        if other:
            found = reporting.scored(job, others, most)
            content |= {"other": found.paths, "other_runner_up": found.runner_up}
        if data and not brief:
            content |= reporting.extras(job, samples, classes, content["paths"], content.get("other"))

        note("Writing the report.")
        effpath.write_report(
            classes,
            out,
            set_names=reporting.set_names(data, other),
            detector=fitted,
            title=title or (job_options["model"] and f"Effective paths of {_short(job_options['model'])}"),
            examples=not brief,
            if_exists=if_exists,
            **content,
        )
        figures = class_figures(classes) | ({"accuracy": None} if by_prediction else {})
    scored = sample_count(content["paths"]) if data else 0
    return figures | {"samples_scored": scored, "class_paths": kept, "report": out}


def _short(model: str) -> str:
    """Without the folders of a Python file."""
    file, _, factory = model.rpartition(":")
    return f"{Path(file).name}:{factory}" if file.endswith(".py") else model
