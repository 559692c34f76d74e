from pathlib import Path
from typing import Any

import click

from effpath.cli import options
from effpath.cli.figures import show

_TRAINING_IMAGES, _EPSILON = 1200, 0.15
_FILES = {
    "weights": "weights.pt",
    "recording": "run.h5",
    "class_paths": "classes.h5",
    "report": "report.html",
}


@click.command()
@click.option(
    "-o",
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    default="effpath-demo",
    show_default=True,
    help="The folder to write to.",
)
@options.force
@options.device
@options.as_json
def demo(out: Path, if_exists: Any, device: str, as_json: bool) -> None:
    """Train a small CNN on digits, and report on its paths.

    It records one batch with its paths selected by backward hooks, profiles the class paths, writes their
    graphs, and sets clean digits beside attacked ones in a report. It needs no network.

    \b
    Example:
      effpath demo --out effpath-demo
    """
    import numpy as np
    import torch
    from sklearn.metrics import roc_auc_score

    import effpath
    from effpath.cli import digits
    from effpath.cli.messages import note
    from effpath.cli.models import checked_device
    from effpath.cli.writing import write_graph
    from effpath.report.write import checked_destinations
    from effpath.store.files import checked_destination

    files = {key: out / name for key, name in _FILES.items()}
    graphs = [out / "graphs" / f"{name}.graphml" for name in digits.NAMES]
    x, y = (each.to(checked_device(device)) for each in digits.shuffled_digits())
    graphs[0].parent.mkdir(parents=True, exist_ok=True)
    for file in [*files.values(), *graphs]:
        checked_destination(file, if_exists)
    checked_destinations(files["report"], if_exists)

    train, fit, test = torch.arange(len(x)).tensor_split([_TRAINING_IMAGES, _TRAINING_IMAGES + 250])
    model = digits.trained(x[train], y[train])

    def about(images: torch.Tensor, rows: torch.Tensor) -> dict[str, Any]:
        pictures = (255 - 255 * images[rows, 0]).round().byte()
        return {"labels": y[rows], "ids": rows, "thumbnails": pictures, "class_names": digits.NAMES}

    note("Selecting paths. The first run compiles the kernels, which are then cached.")
    with effpath.record(model, files["recording"], gradients=True, paths=True, if_exists=if_exists) as run:
        torch.nn.functional.cross_entropy(model(x[test[:32]]), y[test[:32]]).backward()
        run.annotate(**about(x, test[:32]))
    torch.save(model.state_dict(), files["weights"])

    batches = [(x[rows], y[rows]) for rows in train.split(200)]
    classes = effpath.profile(
        model, batches, class_names=digits.NAMES, out=files["class_paths"], if_exists=if_exists
    )
    with classes:
        for path, file in zip(classes.values(), graphs):
            write_graph(path.to_networkx(level="channel"), file, if_exists, name=path.name)

        bad = digits.attacked(model, x, y, _EPSILON)
        with torch.no_grad():
            right = (model(x).argmax(1) == y).cpu()
            fooled = right & (model(bad).argmax(1) != y).cpu()
        detector = effpath.Detector(model, classes).fit(x[fit[right[fit]]], bad[fit[fooled[fit]]])
        clean, other = (
            [
                paths.annotate(**about(images, rows))
                for paths in effpath.extract(model, images[rows], rank=(1, 2))
            ]
            for images, rows in [(x, test), (bad, test[fooled[test]])]
        )
        note("Writing the report.")
        effpath.write_report(
            classes,
            files["report"],
            paths=clean[0],
            runner_up=clean[1],
            other=other[0],
            other_runner_up=other[1],
            set_names=("clean", "attacked"),
            detector=detector,
            title="Effective paths of a small CNN on handwritten digits",
            data=f"scikit-learn's 8×8 digits: class paths from {len(train):,} training images, and "
            f"{len(test)} held-out images beside the {len(other[0])} FGSM attacks on them "
            f"(ε = {_EPSILON}) that succeeded.",
            if_exists=if_exists,
        )
        between = classes.jaccard()[np.triu_indices(len(classes), 1)]
        suspicion = [detector.suspicion(paths) for paths in (clean, other)]
        is_attack = np.repeat([False, True], list(map(len, suspicion)))
        figures = {
            "held_out_accuracy": right[test].float().mean(),
            "synapse_density_of_a_sample": np.mean([path.density() for path in clean[0]]),
            "synapse_density_of_a_class": classes.density().mean(),
            "least_jaccard_between_classes": between.min(),
            "most_jaccard_between_classes": between.max(),
            "overlap_of_clean_digits": np.nanmean(classes.similarity(clean[0]).overall),
            "overlap_of_attacked_digits": np.nanmean(classes.similarity(other[0]).overall),
            "detection_auc": roc_auc_score(is_attack, np.concatenate(suspicion)),
        }
    show(figures | {"graphs": graphs[0].parent} | files, as_json)
