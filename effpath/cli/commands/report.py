from pathlib import Path
from typing import Any

import click

from effpath.cli import options
from effpath.cli.figures import show


@click.command()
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
@options.method
@options.model_and_data
@options.as_json
def report(
    data: Path | None,
    out: Path,
    if_exists: Any,
    counted: Path | None,
    other: Path | None,
    detector: Path | None,
    most: int | None,
    title: str | None,
    theta: float | None,
    last_layers: int | None,
    as_json: bool,
    **model_and_data: Any,
) -> None:
    """Write the path-similarity report, as one HTML file.

    Without --classes it profiles --data first, and keeps the class paths beside the report.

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
    from effpath.cli.job import Job
    from effpath.cli.messages import InputError, note
    from effpath.cli.stored import class_figures, opened
    from effpath.report.write import checked_destinations
    from effpath.store.files import checked_destination

    if not data and (other or not counted):
        raise InputError("Give --data, with --model unless it is an HDF5 file; or --classes on its own.")
    if counted and (theta or last_layers):
        raise InputError(
            "Paths are selected as those of --classes were. Leave out --theta and --last-layers."
        )
    checked_destinations(out, if_exists)
    kept = counted or out.with_suffix(".classes.h5")
    if not counted:
        checked_destination(kept, if_exists)

    job, select = Job(**model_and_data), options.selection(theta, last_layers)
    fitted = opened(detector, "detector") if detector else None
    classes: Any = opened(counted, "class_paths") if counted else None
    samples = job.open(data) if data else None
    others = reporting.open_other(job, other) if other else None
    by_prediction = classes is None and not job.has_labels(samples)
    keep = click.get_current_context().with_resource
    if classes is None and not by_prediction:
        classes = keep(job.profile(samples, select, (), kept, if_exists))
    select = select if classes is None else classes.select
    paths, runner_up = reporting.both_ranks(job, samples, select, most, check=counted is not None)
    if paths and by_prediction:
        note("The samples have no labels, so each counts for its predicted class.")
        classes = keep(job.profile(paths.annotate(labels=paths.predicted), None, (), kept, if_exists))
    other_paths, other_runner_up = reporting.both_ranks(job, others, select, most, check=False)

    note("Writing the report.")
    effpath.write_report(
        classes,
        out,
        paths=paths,
        runner_up=runner_up,
        other=other_paths,
        other_runner_up=other_runner_up,
        set_names=reporting.set_names(data, other),
        detector=fitted,
        title=title or (model_and_data["model"] and f"Effective paths of {job.classifier.name}"),
        data=reporting.describe(data, samples, paths, by_prediction=by_prediction) if data else None,
        if_exists=if_exists,
    )
    figures = class_figures(classes) | ({"accuracy": None} if by_prediction else {})
    show(figures | {"samples_scored": len(paths or ()), "class_paths": kept, "report": out}, as_json)
