"""The demo's steps, from training to the report."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn

import effpath
from effpath.analysis.faithfulness.deletion import deletion_test
from effpath.cli import digits
from effpath.cli.writing import write_graph, write_weights
from effpath.explaining.stories import StoryBatch, with_groups
from effpath.report.content import Content
from effpath.report.samples import rows_with_stories

_TRAINING_IMAGES, _IMAGES_TO_FIT, _IMAGES_TO_TEST, _EPSILON = 1200, 250, 40, 0.15


class Demonstration:
    def __init__(self, device: torch.device, against: Any) -> None:
        self.x, self.y = (each.to(device) for each in digits.shuffled_digits())
        self.train, self.fit, self.test = torch.arange(len(self.x)).tensor_split(
            [_TRAINING_IMAGES, _TRAINING_IMAGES + _IMAGES_TO_FIT]
        )
        self.model = digits.trained(self.x[self.train], self.y[self.train])
        self.against = against

    def write_files(
        self, weights: Path, recording: Path, class_paths: Path, graphs: Sequence[Path]
    ) -> effpath.ClassPaths:
        write_weights(self.model, weights, "replace")
        rows, options = self.test[:32], {"against": self.against, "if_exists": "replace"}
        with effpath.record(self.model, recording, gradients=True, paths=True, **options) as run:
            nn.functional.cross_entropy(self.model(self.x[rows]), self.y[rows]).backward()
            run.annotate(**self._about(self.x, rows))
        batches = [(self.x[rows], self.y[rows], _shown(self.x, rows)) for rows in self.train.split(200)]
        classes = effpath.profile(self.model, batches, class_names=digits.NAMES, out=class_paths, **options)
        for path, file in zip(classes.values(), graphs):
            write_graph(path.to_networkx(level="channel"), file, "replace", name=path.name)
        return classes

    def write_report(self, classes: effpath.ClassPaths, file: Path, if_exists: Any) -> Mapping[str, Any]:
        """Set held-out digits beside attacked ones, and give the report's main figures."""
        model, x, y, fit, test = self.model, self.x, self.y, self.fit, self.test
        bad = digits.attacked(model, x, y, _EPSILON)
        with torch.no_grad():
            right = (model(x).argmax(1) == y).cpu()
            fooled = right & (model(bad).argmax(1) != y).cpu()
        detector = effpath.Detector(model, classes).fit(x[fit[right[fit]]], bad[fit[fooled[fit]]])
        clean, other = self._both_ranks(x, test), self._both_ranks(bad, test[fooled[test]])
        content = Content(
            classes,
            paths=clean[0],
            runner_up=clean[1],
            other=other[0],
            other_runner_up=other[1],
            set_names=("clean", "attacked"),
            detector=detector,
            title="Effective paths of a small CNN on handwritten digits",
            data=f"scikit-learn's 8×8 digits: class paths from {len(self.train):,} training images, and "
            f"{len(test)} held-out images beside the {len(other[0])} FGSM attacks on them "
            f"(ε = {_EPSILON}) that succeeded.",
        )
        content = self._with_stories(with_groups(content), [x[test], bad[test[fooled[test]]]])
        effpath.Explanation(content, progress=True).save(file, if_exists=if_exists)
        between = classes.jaccard()[np.triu_indices(len(classes), 1)]
        suspicion = [detector.suspicion(paths) for paths in (clean, other)]
        is_attack = np.repeat([False, True], list(map(len, suspicion)))
        return {
            "held_out_accuracy": right[test].float().mean(),
            "synapse_density_of_a_sample": np.mean([path.density() for path in clean[0]]),
            "synapse_density_of_a_class": classes.density().mean(),
            "least_jaccard_between_classes": between.min(),
            "most_jaccard_between_classes": between.max(),
            "overlap_of_clean_digits": np.nanmean(classes.similarity(clean[0]).overall),
            "overlap_of_attacked_digits": np.nanmean(classes.similarity(other[0]).overall),
            "detection_auc": roc_auc_score(is_attack, np.concatenate(suspicion)),
        }

    def _with_stories(self, content: Content, images: list[Tensor]) -> Content:
        model, train = self.model, [(self.x[self.train], self.y[self.train])]
        sides = zip(content.sets, images, rows_with_stories(content))
        clean, attacked = (StoryBatch(each.paths[rows], x[rows]) for each, x, rows in sides)
        told = StoryBatch(clean.paths + attacked.paths, torch.cat([clean.x, attacked.x]))
        tested = StoryBatch(content.paths[:_IMAGES_TO_TEST], images[0][:_IMAGES_TO_TEST])
        options: dict[str, Any] = {"against": self.against, "class_names": digits.NAMES}
        means = effpath.circuits(model, train, target="label", reference=train, mean="label", **options)
        opposite, of_tested = (each.opposite(model) if self.against else None for each in (told, tested))
        return replace(
            content,
            opposite=opposite,
            circuits=told.circuits(model, means.reference),
            class_circuits=means,
            faithfulness=effpath.faithfulness(model, tested.x, tested.circuits(model, means.reference)),
            deletion=deletion_test(model, tested.x, tested.paths, opposite=of_tested),
        )

    def _both_ranks(self, images: Tensor, rows: Tensor) -> list[effpath.SamplePaths]:
        found = effpath.extract(self.model, images[rows], rank=(1, 2), against=self.against)
        return [paths.annotate(**self._about(images, rows)) for paths in found]

    def _about(self, images: Tensor, rows: Tensor) -> dict[str, Any]:
        return _shown(images, rows) | {"labels": self.y[rows], "class_names": digits.NAMES}


def _shown(images: Tensor, rows: Tensor) -> dict[str, Any]:
    return {"ids": rows, "thumbnails": (255 - 255 * images[rows, 0]).round().byte()}
