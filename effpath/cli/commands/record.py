from pathlib import Path
from typing import Any

import click

from effpath.cli import options
from effpath.cli.command import command
from effpath.core.messages import InputError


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
@options.walk
@options.against
@options.model_and_data
def record(
    data: Path,
    out: Path,
    layers: tuple[str, ...],
    compress: bool,
    if_exists: Any,
    gradients: bool,
    paths: bool,
    **given: Any,
) -> dict[str, Any]:
    """Write every layer's inputs and outputs to HDF5.

    The other commands take the file as --data, with no model. Gradients are those of the loss against each
    sample's label or, without labels, its prediction.

    \b
    Example:
      effpath record --model net.py:build --weights net.pt --data test.npz \\
        --limit 64 --gradients --out run.h5
    """
    from effpath.cli.job import Job
    from effpath.explaining.recording import record_data

    if not paths and any(given[name] for name in ("positions", "theta", "last_layers", "against")):
        raise InputError(
            "--theta, --last-layers, --against and --position say which paths are selected. "
            "Add --paths, or leave them out."
        )
    job = Job(**given)
    samples = job.data(data)
    kept = {
        "layers": list(layers) or None,
        "compression": "gzip" if compress else None,
        "if_exists": if_exists,
    }
    count, accuracy = record_data(job.explainer(samples), samples, out, gradients, paths, **kept)
    return {"samples": count, "accuracy": accuracy, "bytes": out.stat().st_size, "file": out}
