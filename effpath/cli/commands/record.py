from pathlib import Path
from typing import Any

import click

from effpath.cli import options
from effpath.cli.figures import show


@click.command()
@options.data("The samples: {}.")
@options.out("The HDF5 file to write.")
@click.option(
    "--layer", "layers", metavar="NAME", multiple=True, help="Keep only this layer or pattern. Repeatable."
)
@click.option("--gradients", is_flag=True, help="Also keep gradients of the summed cross-entropy.")
@click.option("--paths", is_flag=True, help="Also keep each sample's path.")
@click.option("--compress", is_flag=True, help="Compress with gzip.")
@options.method
@options.model_and_data
@options.as_json
def record(
    data: Path,
    out: Path,
    if_exists: Any,
    layers: tuple[str, ...],
    gradients: bool,
    paths: bool,
    compress: bool,
    theta: float | None,
    last_layers: int | None,
    as_json: bool,
    **model_and_data: Any,
) -> None:
    """Write every layer's inputs and outputs to HDF5.

    The other commands take the file as --data, with no model. Gradients are those of the loss against each
    sample's label or, without labels, its prediction.

    \b
    Example:
      effpath record --model net.py:build --weights net.pt --data test.npz \\
        --limit 64 --gradients --out run.h5
    """
    import torch

    import effpath
    from effpath.cli.accuracy import Accuracy
    from effpath.cli.data import Data
    from effpath.cli.job import Job
    from effpath.cli.messages import InputError
    from effpath.store.files import checked_destination

    checked_destination(out, if_exists)
    if not paths and (theta or last_layers):
        raise InputError(
            "--theta and --last-layers say how paths are selected. Add --paths, or leave them out."
        )
    job = Job(**model_and_data)
    if not isinstance(samples := job.open(data), Data):
        raise InputError(
            f"{data} is one of effpath's own files. Give --data the samples to run the model on."
        )
    accuracy = Accuracy(len(samples.class_names))
    recording = effpath.record(
        job.classifier.module,
        out,
        layers=list(layers) or None,
        gradients=gradients,
        paths=paths,
        select=options.selection(theta, last_layers),
        compression="gzip" if compress else None,
        if_exists=if_exists,
    )
    with recording as run, torch.set_grad_enabled(gradients):
        for batch in job.batches(samples, "record"):
            assert batch.x is not None
            scores = job.classifier.scores(batch.x)
            labels = scores.argmax(1) if batch.labels is None else batch.labels.to(scores.device)
            if gradients:
                job.classifier.module.zero_grad()
                torch.nn.functional.cross_entropy(scores, labels, reduction="sum").backward()
            run.annotate(**job.annotations(samples, batch))
            accuracy.add(scores.argmax(1).tolist(), None if batch.labels is None else labels.tolist())
    show(accuracy.checked() | {"bytes": out.stat().st_size, "file": out}, as_json)
