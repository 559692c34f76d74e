"""The relevance paths of an answer: one for each token, and one for the log probability of the whole."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from effpath.core.class_indices import IGNORED
from effpath.core.selection import Relevance
from effpath.effects.reference import Reference
from effpath.explaining.language.questions import Question
from effpath.extraction.extract import extract
from effpath.paths.sample import SamplePath, SamplePaths
from effpath.sources.models import LoadedModel
from effpath.walk.scores import default_scores


@dataclass(frozen=True)
class Answering:
    """One question to a model, with its stand-ins."""

    model: LoadedModel
    question: Question
    select: Relevance
    reference: Reference | None

    @property
    def stand_ins(self) -> dict[str, Any]:
        return {"baseline": self.question.paired, "reference": self.reference}

    def paths(self) -> SamplePaths:
        """Those of the tokens in turn, from one forward pass. If they are several, then that of the whole answer."""
        question, answer = self.question, self.question.answer
        places, found = list(range(len(answer))), SamplePaths()
        if question.rival is not None:
            place = places.pop(question.rival[0])
            found += self._found(
                target=answer[place], against=question.rival[1], positions=question.positions[place]
            )
        if places and len(answer) == 1:
            found += self._found(target=answer[0], against=question.contrast)
        elif places:
            labels = torch.full((1, question.positions[-1] + 2), IGNORED)
            labels[0, [question.positions[place] + 1 for place in places]] = torch.tensor(answer)[places]
            found += self._found(target=labels, against=question.contrast)
        found = found[np.argsort(found.positions)]
        if len(answer) > 1:
            name = f"the log probability of {''.join(question.tokenizer.readable(answer))!r}"
            alike = replace(self, select=cast(Relevance, found[0].select))  # with the rule that was chosen
            found += alike._found(scores=self._log_probability, task="regression", class_names=[name])
        return self._finished(found)

    def paths_at(self, positions: Any, target: int | None) -> SamplePaths:
        """Of the next token after some of the prompt's own."""
        against = self.question.contrast if self.question.rival is None else self.question.rival[1]
        return self._finished(self._found(target=target, against=against, positions=positions))

    def _found(self, **asked: Any) -> SamplePaths:
        return extract(self.model, self.question.inputs(), select=self.select, **self.stand_ins, **asked)

    def _log_probability(self, output: Any) -> Tensor:
        answer = torch.tensor(self.question.answer)
        logits = default_scores(output)[:, -len(answer) - 1 : -1]
        logits = logits if logits.dtype == torch.float64 else logits.float()
        return logits.log_softmax(2).gather(2, answer[None, :, None].to(logits.device)).sum(1)

    def probabilities(self, paths: Sequence[SamplePath]) -> list[float]:
        """Of each path's token. A score against the rest is its log odds."""
        if all(path.against == "rest" for path in paths):
            return torch.tensor([path.score for path in paths]).sigmoid().tolist()
        with torch.no_grad():
            (logits,) = self.model.scores(self.question.inputs())
        return [float(logits[path.position].softmax(0)[path.target]) for path in paths]

    def _finished(self, paths: SamplePaths) -> SamplePaths:
        (tokens,) = self.question.tokenizer.tokens(self.question.inputs())
        return paths.annotate(ids=[self.question.id] * len(paths), tokens=[tokens] * len(paths))
