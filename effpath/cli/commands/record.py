from contextlib import nullcontext
from pathlib import Path
from typing import Any

import click

from effpath.cli import options
from effpath.cli.command import command


@command()
@options.data("The samples: {}.")
@options.out("The HDF5 file to write.")
@click.option(
    "--layer", "layers", metavar="NAME", multiple=True, help="Keep only this layer or pattern. Repeatable."
)
@click.option("--gradients", is_flag=True, help="Also keep gradients of the summed loss.")
@click.option("--paths", is_flag=True, help="Also keep each sample's path.")
@click.option("--compress", is_flag=True, help="Compress with gzip.")
@options.positions
@options.method
@options.model_and_data
def record(
    data: Path,
    out: Path,
    if_exists: Any,
    layers: tuple[str, ...],
    gradients: bool,
    paths: bool,
    compress: bool,
    positions: list[int] | None,
    **job_options: Any,
) -> dict[str, Any]:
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
    from effpath.cli.job import Job, tagged_positions
    from effpath.cli.losses import loss
    from effpath.core.class_indices import by_position
    from effpath.core.messages import InputError

    if not paths and (positions or any(job_options[name] for name in ("theta", "last_layers", "against"))):
        raise InputError(
            "--theta, --last-layers, --against and --position say which paths are selected. "
            "Add --paths, or leave them out."
        )
    job = Job(**job_options)
    samples = job.data(data)
    request = job.request(samples, positions=positions)
    accuracy = Accuracy(len(samples.class_names), request.task)
    recording = effpath.record(
        job.classifier.module,
        out,
        layers=list(layers) or None,
        gradients=gradients,
        paths=paths,
        select=request.select,
        against=request.against,
        task=request.task,  # type: ignore[arg-type]
        compression="gzip" if compress else None,
        if_exists=if_exists,
    )
    with recording as run, torch.set_grad_enabled(gradients):
        for batch in job.batches(samples, "record"):
            assert batch.x is not None
            with run.explaining(positions=tagged_positions(request, batch)) if paths else nullcontext():
                scores = job.classifier.scores(batch.x)
            labels = None if batch.labels is None else by_position(batch.labels, request.task)
            if gradients:
                job.classifier.module.zero_grad()
                loss(scores, labels, request.task).backward()
            run.annotate(**samples.annotations(batch))
            if labels is not None:
                accuracy.add(scores.argmax(-1).cpu().numpy(), labels.numpy())
        figures = {"samples": run.samples, "accuracy": accuracy.checked()}
    return figures | {"bytes": out.stat().st_size, "file": out}
