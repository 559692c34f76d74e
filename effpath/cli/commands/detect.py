from pathlib import Path
from typing import Any

import click

from effpath.cli import options
from effpath.cli.command import command
from effpath.core.messages import InputError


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
    **given: Any,
) -> dict[str, Any]:
    """Fit a detector of unusual inputs, or score samples with one.

    Half of each set fits it. The other half sets its threshold and measures what it catches. A detector
    with a --reference needs --model and the samples themselves, and cannot score stored paths.

    \b
    Examples:
      effpath detect --classes classes.h5 --clean clean.h5 \\
        --adversarial attacked.h5 --out detector.h5
      effpath detect --detector detector.h5 --model timm:resnet18 \\
        --data uploads --csv scores.csv
    """
    import effpath
    from effpath.analysis.detection.holdout import fit_on_half, suspects
    from effpath.cli.job import Job, opened
    from effpath.cli.writing import write_table
    from effpath.explaining.features import featured

    if saved and (not data or any((classes, clean, adversarial, reference, false_positive_rate, out))):
        raise InputError("--detector scores --data, and takes none of the options that fit a new detector.")
    if not (saved or (classes and clean)):
        raise InputError("Give --classes and --clean to fit a detector, or --detector and --data to use one.")
    if table and not data:
        raise InputError("--csv holds the scores of --data. Give that too.")
    job, figures = Job(**given), {}

    def features(path: Any) -> Any:
        samples = (job.open if detector.reference is None else job.data)(path, labelled=False)
        return featured(detector, job.explainer(samples), samples)

    if saved:
        detector = opened(saved, "detector")
        job.follow(detector.classes)
    elif classes:
        job.follow(counted := opened(classes, "class_paths"))
        labelled = job.data(reference) if reference else None
        if labelled and not labelled.labelled:
            raise InputError("--reference needs labels. Sort pictures into class folders, or give --labels.")
        unit: Any = "synapse" if "synapse" in counted.units else "weight"
        detector = effpath.Detector(
            job.model.module if labelled else None, counted, unit=unit, reference=labelled
        )
        sets = features(clean), features(adversarial) if adversarial else None
        figures = fit_on_half(detector, *sets, false_positive_rate or 0.05)
        if out:
            detector.save(out, if_exists=if_exists)
    figures |= {"threshold": detector.threshold, "detector": out or saved}
    if data:
        found = suspects(detector, features(data))
        flagged = None if detector.threshold is None else found["flagged"].sum()
        write_table(found, table, if_exists)
        figures |= {"scored": len(found), "flagged": flagged, "csv": table, "samples": found}
    return figures
