from pathlib import Path
from typing import Any

import click

from effpath.cli import options
from effpath.cli.command import command


@command()
@click.option("--classes", type=options.FILE, help="Class paths, to fit a new detector on.")
@click.option("--clean", type=options.FILE_OR_FOLDER, help="Clean samples to fit on, in any form of --data.")
@click.option(
    "--adversarial", type=options.FILE_OR_FOLDER, help="Attacked samples to fit on, if there are any."
)
@click.option(
    "--reference",
    type=options.FILE_OR_FOLDER,
    help="Labelled clean samples. They make a much better detector.",
)
@click.option(
    "--false-positive-rate",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    help="The share of clean samples that a new detector may flag.  [default: 0.05]",
)
@options.out("The HDF5 file for the new detector.", required=False)
@click.option("--detector", "saved", type=options.FILE, help="A saved detector, in place of a new one.")
@options.data("The samples to score: {}; a recording; or paths of ranks 1 and 2.", required=False)
@options.table("Write the scores of --data here.")
@options.model_and_data
def detect(
    classes: Path | None,
    clean: Path | None,
    adversarial: Path | None,
    reference: Path | None,
    false_positive_rate: float | None,
    out: Path | None,
    if_exists: Any,
    saved: Path | None,
    data: Path | None,
    table: Path | None,
    **model_and_data: Any,
) -> dict[str, Any]:
    """Fit a detector of unusual inputs, or score samples with one.

    Half of each set fits it. The other half sets its threshold and gives the printed figures. A detector
    with a --reference needs --model and the samples themselves, and cannot score stored paths.

    \b
    Examples:
      effpath detect --classes classes.h5 --clean clean.h5 \\
        --adversarial attacked.h5 --out detector.h5
      effpath detect --detector detector.h5 --model timm:resnet18 \\
        --data uploads --csv scores.csv
    """
    from effpath.cli import detection
    from effpath.cli.job import Job
    from effpath.cli.stored import opened
    from effpath.cli.writing import write_csv
    from effpath.core.messages import InputError

    if saved and (not data or any((classes, clean, adversarial, reference, false_positive_rate, out))):
        raise InputError("--detector scores --data, and takes none of the options that fit a new detector.")
    if table and not data:
        raise InputError("--csv holds the scores of --data. Give that too.")
    job, figures = Job(**model_and_data), {}
    if saved:
        detector = opened(saved, "detector")
        job.follow(detector.classes)
    elif classes and clean:
        detector = detection.new_detector(job, opened(classes, "class_paths"), reference)
        figures = detection.fit(detector, job, clean, adversarial, false_positive_rate or 0.05)
        if out:
            detector.save(out, if_exists=if_exists)
    else:
        raise InputError("Give --classes and --clean to fit a detector, or --detector and --data to use one.")
    figures |= {"threshold": detector.threshold, "detector": out or saved}
    if data:
        rows = detection.score(detector, job, data)
        if table:
            write_csv(rows, rows[0], table, if_exists)
        flagged = None if detector.threshold is None else sum(row["flagged"] for row in rows)
        figures |= {"scored": len(rows), "flagged": flagged, "csv": table, "samples": rows}
    return figures
