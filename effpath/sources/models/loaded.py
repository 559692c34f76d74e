"""A model together with what it takes to feed it and to read its output."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from effpath.capture.running import evaluating
from effpath.core.errors import EffpathError
from effpath.core.messages import InputError, cause
from effpath.core.models import Loaded
from effpath.paths.batch import STANDING_ALONE
from effpath.sources.models.alignment import aligned
from effpath.sources.models.generation import likeliest
from effpath.sources.models.preprocessing import Preprocessed, Preprocessing
from effpath.sources.models.text import Prompt, Tokenizer
from effpath.walk.scores import default_scores


@dataclass(frozen=True, repr=False)
class LoadedModel(Loaded):
    """What ``load_model`` gives: a ``module`` with its preprocessing, ``class_names`` and ``task``."""

    module: nn.Module
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    class_names: tuple[str, ...] | None = None
    #: The WordNet id of each class, where the model's library knows them.
    class_ids: tuple[str, ...] | None = None
    task: str = "classification"
    name: str = ""
    #: The names or folders in which a Hugging Face model's tokenizer may be.
    places: tuple[str, ...] = ()

    def __repr__(self) -> str:
        classes = f", {len(self.class_names):,} classes" if self.class_names else ""
        return f"<LoadedModel {self.name}: {self.task}{classes}, on {self.device}; preprocessing: {self.preprocessing}>"

    @property
    def device(self) -> torch.device:
        """Where its first weights are."""
        held = (each.device for each in self.module.parameters() if not each.is_meta)
        return next(held, torch.device("cpu"))

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self.preprocessing.tokenizer

    @property
    def per_token(self) -> bool:
        return self.task in ("tokens", "next-token")

    def place(self, x: Preprocessed) -> Preprocessed:
        """A batch on the model's device."""
        if isinstance(x, torch.Tensor):
            return x.to(self.device)
        return {
            key: value.to(self.device) if isinstance(value, torch.Tensor) else value
            for key, value in x.items()
        }

    def __call__(self, x: Preprocessed) -> Any:
        """The module's output in eval mode."""
        x, gradients = self.place(x), torch.is_grad_enabled()
        if any(each.training for each in self.module.modules()):
            with evaluating(self.module), torch.set_grad_enabled(gradients):
                return self._forward(x)
        return self._forward(x)

    def _forward(self, x: Preprocessed) -> Any:
        return self.module(x) if isinstance(x, torch.Tensor) else self.module(**x)

    def aligned(self, prompt: Prompt, baseline: Prompt) -> list[int]:
        """The baseline's token ids, made as many as the prompt's. The two may differ in one span of any length."""
        if (tokenizer := self.tokenizer) is None:
            raise InputError(f"{self.name} has no tokenizer, so its baseline cannot be a text.")

        def scores(texts: Sequence[list[int]]) -> torch.Tensor:
            with torch.no_grad():
                found = self.scores(tokenizer.stack(list(map(tokenizer, texts))))
            return found[:, -1] if self.per_token else found

        return aligned(tokenizer.encode(prompt), tokenizer.encode(baseline), tokenizer, scores)

    def generate(self, prompt: Prompt, tokens: int = 20) -> str:
        """A language model's likeliest continuation of a text, or its answer to messages, up to so many tokens."""
        if self.task != "next-token" or (tokenizer := self.tokenizer) is None:
            raise InputError(f"{self.name} is no language model with a tokenizer, so it writes no text.")
        x = tokenizer.stack([tokenizer(tokenizer.encode(prompt))])
        return tokenizer.text(likeliest(self, x, tokens)[0])

    def scores(self, x: Preprocessed) -> torch.Tensor:
        """[sample, class] or [sample, token, class]. A single logit stands for two rival classes."""
        try:
            output = self(x)
        except (EffpathError, MemoryError):  # a recording's hooks raise in here, as when the disk is full
            raise
        except Exception as error:
            raise InputError(
                f"{self.name} fails on a batch of shape {shape_of(x)} ({cause(error)}). "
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
        scores = scores.float() if scores.dtype in (torch.float16, torch.bfloat16) else scores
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
                "Give class_names= one name for each, in the order of the model's outputs."
            )
        return replace(self, class_names=names), count

    def _not_scores(self, got: str) -> InputError:
        wanted = "[sample, token, class]" if self.per_token else "[sample, class]"
        return InputError(
            f"{self.name} returns {got}, not one score for each class. Have a factory wrap it in a module "
            f"that returns {wanted} scores, or say what it does with task=."
        )


def shape_of(x: Any) -> object:
    if isinstance(x, torch.Tensor):
        return list(x.shape)
    return {key: list(value.shape) for key, value in x.items() if isinstance(value, torch.Tensor)}


def first_input(x: Preprocessed) -> torch.Tensor:
    return x if isinstance(x, torch.Tensor) else x.get("input_ids", next(iter(x.values())))
