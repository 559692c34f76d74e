"""A model together with what it takes to feed it and to read its output."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from effpath.core.errors import EffpathError
from effpath.core.messages import InputError, cause
from effpath.core.models import Loaded
from effpath.paths.batch import STANDING_ALONE
from effpath.sources.models.preprocessing import Preprocessed, Preprocessing
from effpath.walk.scores import default_scores


@dataclass(frozen=True)
class LoadedModel(Loaded):
    module: nn.Module
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    class_names: tuple[str, ...] | None = None
    #: The WordNet id of each class, where the model's library knows them.
    class_ids: tuple[str, ...] | None = None
    task: str = "classification"
    name: str = ""
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))

    @property
    def per_token(self) -> bool:
        return self.task in ("tokens", "next-token")

    def place(self, x: Preprocessed) -> Preprocessed:
        """A batch on the model's device."""
        if isinstance(x, torch.Tensor):
            return x.to(self.device)
        return {key: value.to(self.device) for key, value in x.items()}

    def __call__(self, x: Preprocessed) -> Any:
        x = self.place(x)
        return self.module(x) if isinstance(x, torch.Tensor) else self.module(**x)

    def scores(self, x: Preprocessed) -> torch.Tensor:
        """[sample, class] or [sample, token, class]. A single logit stands for two rival classes."""
        try:
            output = self(x)
        except (EffpathError, MemoryError):  # a recording's hooks raise in here, as when the disk is full
            raise
        except Exception as error:
            shape = list(x.shape) if isinstance(x, torch.Tensor) else {k: list(v.shape) for k, v in x.items()}
            raise InputError(
                f"{self.name} fails on a batch of shape {shape} ({cause(error)}). "
                "Fit the data to it with resize=, inputs= or preprocess=."
            ) from error
        try:
            scores = default_scores(output)
        except ValueError:
            scores = output
        if not isinstance(scores, torch.Tensor):
            raise self._not_scores(f"a {type(scores).__name__}")
        if scores.ndim != 3 if self.per_token else any(side != 1 for side in scores.shape[2:]):
            raise self._not_scores(f"shape {list(scores.shape)}")
        if not self.per_token:
            scores = scores.reshape(len(first_input(x)), -1)
        single = scores.shape[-1] == 1 and self.task not in STANDING_ALONE
        return torch.cat([torch.zeros_like(scores), scores], -1) if single else scores

    def tried_on(self, x: Preprocessed) -> tuple["LoadedModel", int]:
        """Itself with all its names, and how many classes it has. Data that does not fit fails here, early."""
        with torch.no_grad():
            count = self.scores(x).shape[-1]
        names = self.class_names
        if names is not None and len(names) == 1 and count == 2 and self.task not in STANDING_ALONE:
            names = (f"not {names[0]}", names[0])
        if names is not None and len(names) != count:
            raise InputError(
                f"There are {len(names)} class names, but {self.name} has {count} classes. "
                "Give class_names= a file with one name a line, in the order of the model's outputs."
            )
        return replace(self, class_names=names), count

    def _not_scores(self, got: str) -> InputError:
        wanted = "[sample, token, class]" if self.per_token else "[sample, class]"
        return InputError(
            f"{self.name} returns {got}, not one score for each class. Have a factory wrap it in a module "
            f"that returns {wanted} scores, or say what it does with task=."
        )


def first_input(x: Preprocessed) -> torch.Tensor:
    return x if isinstance(x, torch.Tensor) else x.get("input_ids", next(iter(x.values())))
