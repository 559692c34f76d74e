"""How each kind of result ranks the units, and how the same procedure ranks them for a wrong class."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from effpath.analysis.faithfulness.trials import ScoredBatch
from effpath.analysis.path_units import strengths
from effpath.core.selection import Relevance, Selection
from effpath.effects.circuit import Circuit
from effpath.effects.circuit_sets import Circuits, ClassCircuits
from effpath.effects.live import CircuitJob
from effpath.effects.patching import Patcher, own_reference
from effpath.extraction.extract import extract
from effpath.kernels.jit import Array
from effpath.paths.base import Path
from effpath.paths.class_path import ClassPath
from effpath.paths.classes import ClassPaths
from effpath.paths.sample import SamplePath, SamplePaths
from effpath.walk.batch_splitting import check_part, parts_of
from effpath.walk.request import Request

_KINDS = "circuits, class circuits, one circuit, paths, class paths or one path"


@dataclass
class SharedInput:
    """An ``x`` for several tests of the same paths and stand-ins, which then share the passes that they all need."""

    x: Any
    parts: list[ScoredBatch] | None = None


@dataclass(frozen=True)
class JudgedExplanation:
    """What ``faithfulness`` was given: one circuit or path for each ``"sample"``, each ``"class"``, or ``"all"``."""

    found: Any
    per: str
    first: Circuit | Path

    @staticmethod
    def of(found: Any) -> JudgedExplanation:
        if isinstance(found, Circuit | Path):
            return JudgedExplanation(found, "all", found)
        if isinstance(found, list | tuple):
            found = (
                Circuits(found) if all(isinstance(each, Circuit) for each in found) else SamplePaths.of(found)
            )
        if not isinstance(found, Circuits | SamplePaths | ClassCircuits | ClassPaths):
            raise TypeError(f"faithfulness takes {_KINDS}, not {type(found).__name__}.")
        if not len(found):
            raise ValueError("There is no circuit or path to measure.")
        if isinstance(found, Sequence):
            return JudgedExplanation(found, "sample", found[0])
        return JudgedExplanation(found, "class", found[next(iter(found))])

    @property
    def origin(self) -> Any:
        """The settings, of which a lone class path has none."""
        if isinstance(self.first, Circuit):
            return self.first.settings
        if isinstance(self.first, SamplePath):
            return self.first.batch.origin
        return self.found.header.origin if self.per == "class" else None

    @property
    def by_relevance(self) -> bool:
        return isinstance(self.first, Path) and self.first.layer_table.by_relevance

    def stand_ins(self, baseline: Any, reference: Any) -> Any:
        """The reference to use, so that the explanation's stand-ins never turn into zeros unnoticed."""
        if isinstance(self.first, Circuit):
            return own_reference(self.first, baseline, reference)
        kind = self.origin.stand_in if self.by_relevance and self.origin else "zero"
        if baseline is None and reference is None and kind != "zero":
            argument = "baseline=" if kind == "baseline" else "reference="
            raise ValueError(f"The paths were found with {argument}. Pass it here too.")
        return reference

    def request(self, target: Any, against: Any, scores: Any) -> Request:
        """The score that was explained, unless ``target`` and ``against`` name another."""

        def own(field: str) -> Any:
            members = self.found if self.per == "sample" else [self.first] * (self.per == "all")
            values = [getattr(each, field, None) for each in members]
            known = values and all(isinstance(each, int) for each in values)
            return None if not known else values if self.per == "sample" else values[0]

        task, contrast = (self.origin.task, self.origin.against) if self.origin else ("classification", None)
        if against is None:
            against = contrast if target is not None or own("against") is None else own("against")
        if isinstance(against, str) and against == "chosen":
            raise ValueError("The samples had contrasts of their own. Pass target= and against= here too.")
        positions = own("position")
        return Request.of(
            target=own("target") if target is None else target,
            against=against,
            scores=scores,
            task=task,
            positions=[[each] for each in positions] if isinstance(positions, list) else positions,
        )

    def scored_batches(
        self, model: nn.Module, x: Any, baseline: Any, batch_size: int | None, request: Request
    ) -> list[ScoredBatch]:
        """``x`` in parts, each run once, and checked against the samples that were explained."""
        if isinstance(x, SharedInput):
            x.parts = x.parts or self.scored_batches(model, x.x, baseline, batch_size, request)
            return x.parts
        parts: list[ScoredBatch] = []
        for batch in parts_of(model, x, request, batch_size, baseline):
            patcher = Patcher(model, batch.inputs, request)
            check_part(batch, patcher.layout.placements)
            done = parts[-1].span.stop if parts else 0
            if self.per == "sample" and len(self.found) < done + patcher.samples:
                raise self._miscounted(f"at least {done + patcher.samples}")
            parts.append(ScoredBatch(patcher, batch.baseline, done))
        if self.per == "sample":
            self._check_pairing(np.concatenate([part.patcher.keys() for part in parts]).tolist())
        return parts

    def _check_pairing(self, keys: list[int]) -> None:
        """Other inputs, such as noisy copies, may be meant. The same ones in another order rarely are."""
        if len(self.found) != len(keys):
            raise self._miscounted(str(len(keys)))
        places = {key: place for place, key in enumerate(keys)}
        for place, each in enumerate(self.found):
            if each.key != keys[place] and each.key in places:
                warnings.warn(
                    f"Circuit or path {place} was found for sample {places[each.key]} of x, and is measured on "
                    f"sample {place}. Was the data shuffled?",
                    stacklevel=4,
                )
                return

    def _miscounted(self, samples: str) -> ValueError:
        return ValueError(
            f"There are {len(self.found)} circuits or paths for {samples} samples: give one each."
        )

    def members(self, target: Tensor) -> list[Any]:
        """The circuit or path of each sample."""
        if self.per == "sample":
            return list(self.found)
        if self.per == "all":
            return [self.found] * len(target)
        if missing := [each for each in target.unique().tolist() if each not in set(self.found)]:
            raise ValueError(
                f"A sample's class is {missing[0]}, and there is no path or circuit for that class."
            )
        by_class = {each: self.found[each] for each in target.unique().tolist()}
        return [by_class[each] for each in target.tolist()]

    def directions(self, samples: int) -> Array:
        """For each sample, -1 if its path shows what lowered the score, and else 1."""
        members = self.found if self.per == "sample" else [self.first] * samples
        return np.array([each.direction if isinstance(each, SamplePath) else 1 for each in members])

    def by_gradient(self, parts: Sequence[ScoredBatch], request: Request, means: Any) -> list[Circuit] | None:
        """Each sample's circuit from one plain gradient, unless that is what is being judged."""
        first = self.first
        plain = isinstance(first, Circuit) and (first.settings.steps, first.settings.rule) == (1, "gradient")
        if self.per != "sample" or plain:
            return None
        layers = first.layers if isinstance(first, Circuit) and first.settings.own_layers else None
        try:
            return list(_circuits_again(parts, CircuitJob(request, layers=layers), means))
        except ValueError:  # paths need no gradients, and a quantised model has none
            return None

    def redone(self, parts: Sequence[ScoredBatch], request: Request, means: Any) -> list[Any]:
        """The circuit or path of each sample by the same procedure, for another request."""
        if self.per == "class":
            return self.members(request.target)
        first = self.first
        if isinstance(first, Circuit):
            settings = first.settings
            job = CircuitJob(request, settings.steps, first.layers if settings.own_layers else None)
            found = _circuits_again(parts, replace(job, rule=settings.rule), means)
            circuits = [found.mean()] * len(found) if self.per == "all" else found
            return [
                c if first.chosen is None else c.top(len(first.chosen), kind=first.chosen_from)
                for c in circuits
            ]
        select, direction = (self.origin.select, self.origin.direction) if self.origin else (None, None)
        select = select or (Relevance() if self.by_relevance else None)
        paths = found_again(parts, replace(request, direction=request.direction or direction), select, means)
        if isinstance(first, ClassPath):
            return [ClassPaths.from_paths(paths, [0] * len(paths), units=first.units)[0]] * len(paths)
        return list(paths)

    def wrong(self, request: Request, classes: int, generator: torch.Generator) -> Request:
        """A settled request, aimed at the other class of its contrast, or else at one drawn by chance."""
        target = request.target
        if classes == 1:
            return replace(request, direction=-1)
        pool = torch.tensor(list(self.found)) if self.per == "class" else torch.arange(classes)
        if isinstance(request.against, Tensor) and torch.isin(request.against, pool).all():
            return replace(request, target=request.against, against=target)
        if len(pool) < 2:
            raise ValueError("The control needs the path or circuit of a second class.")
        one = self.per == "all" and len(target.unique()) == 1
        place = torch.searchsorted(pool := pool.sort().values, target)
        onward = torch.randint(1, len(pool), (1 if one else len(target),), generator=generator)
        return replace(request, target=pool[(place + onward) % len(pool)])


def found_again(
    parts: Sequence[ScoredBatch], request: Request, select: Selection | None, means: Any
) -> SamplePaths:
    """Each sample's path for a settled request."""
    paths = SamplePaths()
    for part in parts:
        x, own = part.patcher.inputs, request.part(part.span.start, part.patcher.samples)
        options = {
            name: getattr(own, name)
            for name in ("target", "against", "scores", "task", "positions", "shared")
        }
        if isinstance(select, Relevance):
            options |= {"baseline": part.baseline, "reference": means}
        else:
            options["direction"] = request.direction or 1
        paths += extract(part.patcher.model, x, select=select, **options)
    return paths


def _circuits_again(parts: Sequence[ScoredBatch], job: CircuitJob, means: Any) -> Circuits:
    def of(part: ScoredBatch) -> Iterable[Circuit]:
        own = replace(job, request=job.request.part(part.span.start, part.patcher.samples))
        return own.run(part.patcher.model, part.patcher.inputs, part.baseline, means)

    return Circuits(each for part in parts for each in of(part))


def merits(members: Sequence[Any], patcher: Patcher, names: Sequence[str]) -> Array:
    """[sample, unit]: the larger, the earlier a unit is replaced or kept."""
    rows: dict[int, Array] = {}
    for sample, each in enumerate(members):
        if id(each) not in rows:
            by_layer = (
                _effects(each, patcher, names)
                if isinstance(each, Circuit)
                else strengths(each, sample, patcher, names)
            )
            rows[id(each)] = np.concatenate([by_layer[name] for name in names])
    return np.stack([rows[id(each)] for each in members])


def _effects(circuit: Circuit, patcher: Patcher, names: Sequence[str]) -> dict[str, Array]:
    """Signed effects, with the nodes that ``top`` kept ahead of all others."""
    chosen = {} if circuit.chosen is None else circuit.indices()
    lead = 2 * float(np.abs(circuit.row).max())
    found = {}
    for name in names:
        found[name] = np.zeros(patcher.axes(name).unit.size)
        if name in circuit.units.numbers:
            found[name] += circuit.effects(name)
            found[name][chosen.get(name, [])] += lead
    return found
