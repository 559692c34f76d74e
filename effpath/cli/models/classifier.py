"""A model together with what it takes to feed it and to read its output."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from effpath.cli.messages import InputError, cause
from effpath.cli.models.preprocessing import Preprocessed, Preprocessing
from effpath.walk.scores import default_scores


@dataclass(frozen=True)
class Classifier:
    module: nn.Module
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    class_names: tuple[str, ...] | None = None
    #: The WordNet id of each class, where the model's library knows them.
    class_ids: tuple[str, ...] | None = None
    name: str = ""
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))

    def place(self, x: Preprocessed) -> Preprocessed:
        """A batch on the model's device."""
        if isinstance(x, torch.Tensor):
            return x.to(self.device)
        return {key: value.to(self.device) for key, value in x.items()}

    def __call__(self, x: Preprocessed) -> Any:
        x = self.place(x)
        return self.module(x) if isinstance(x, torch.Tensor) else self.module(**x)

    def scores(self, x: Preprocessed) -> torch.Tensor:
        """[sample, class]. A single logit stands for two classes, as it does in the walk."""
        try:
            output = self(x)
        except Exception as error:
            shape = list(x.shape) if isinstance(x, torch.Tensor) else {k: list(v.shape) for k, v in x.items()}
            raise InputError(
                f"{self.name} fails on a batch of shape {shape} ({cause(error)}). "
                "Fit the data to it with --resize, --inputs or --preprocess."
            ) from error
        try:
            scores = default_scores(output)
        except ValueError:
            scores = output
        if not isinstance(scores, torch.Tensor) or any(side != 1 for side in scores.shape[2:]):
            got = (
                f"shape {list(scores.shape)}"
                if isinstance(scores, torch.Tensor)
                else f"a {type(scores).__name__}"
            )
            raise InputError(
                f"{self.name} returns {got}, not one score for each class. "
                "Have a factory wrap it in a module that returns [sample, class] scores."
            )
        samples = len(x if isinstance(x, torch.Tensor) else next(iter(x.values())))
        scores = scores.reshape(samples, -1)
        return torch.cat([torch.zeros_like(scores), scores], 1) if scores.shape[1] == 1 else scores

    def count_classes(self, x: Preprocessed) -> int:
        """Try the model on a batch, so that data which does not fit it fails before any long work."""
        with torch.no_grad():
            count = self.scores(x).shape[1]
        if self.class_names is not None and len(self.class_names) != count:
            raise InputError(
                f"There are {len(self.class_names)} class names, but {self.name} has {count} classes. "
                "Give --class-names a file with one name a line, in the order of the model's outputs."
            )
        return count
