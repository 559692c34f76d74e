"""Notices a model that does no better than guessing, which usually means that it is fed wrongly."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from effpath.cli.messages import warn
from effpath.paths.sample import SamplePaths


def near_chance(correct: int, samples: int, classes: int) -> bool:
    """Whether accuracy is within a tenth of the way from guessing to perfect, or within guessing's noise.

    A handful of samples cannot tell, and neither can a score in the upper half of that range.
    """
    if samples < 10:
        return False
    chance = 1 / classes
    noise = 2 * math.sqrt(chance * (1 - chance) / samples)
    return correct / samples < chance + min(max(noise, (1 - chance) / 10), (1 - chance) / 2)


@dataclass
class Accuracy:
    classes: int = 2
    samples: int = 0
    labelled: int = 0
    correct: int = 0

    def add(self, predicted: Sequence[int], labels: Sequence[int] | None) -> None:
        """A label of -1 stands for none."""
        self.samples += len(predicted)
        self.labelled += sum(label >= 0 for label in labels or ())
        self.correct += sum(a == b for a, b in zip(predicted, labels or ()))

    def add_paths(self, paths: SamplePaths) -> None:
        self.classes = paths.batches[0].origin.classes
        self.add(paths.predicted.tolist(), paths.labels.tolist())

    def checked(self) -> dict[str, Any]:
        """The figures, after a warning if they are near chance."""
        accuracy = self.correct / self.labelled if self.labelled else None
        if near_chance(self.correct, self.labelled, self.classes):
            warn(
                f"accuracy is {accuracy:.1%} on {self.labelled:,} samples, "
                f"and guessing gives {1 / self.classes:.1%}. "
                "The labels or the preprocessing are probably wrong: check the mapping above, --weights, "
                "--resize, --mean and --std."
            )
        return {"samples": self.samples, "accuracy": accuracy}
