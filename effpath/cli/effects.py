"""Circuits from any form of ``--data``."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import effpath
from effpath.capture.running import evaluating
from effpath.cli.counting import can_count
from effpath.cli.job import LABEL, Job
from effpath.core.messages import InputError
from effpath.effects.circuit_sets import Circuits, ClassCircuits
from effpath.effects.stand_ins import reference_of
from effpath.sources.data import Data
from effpath.sources.data.samples import LoadedBatch
from effpath.walk.request import Request

#: How many samples give the means that stand in for the units.
REFERENCE_SAMPLES = 128


@dataclass
class Effects:
    """Finds circuits by one request, with one kind of stand-in."""

    job: Job
    request: Request
    #: Data whose means stand in, and after the first circuits those means. None is zero.
    reference: Any = None
    baseline: Data | None = None
    steps: int = 1
    layers: list[str] | None = None
    quiet: bool = False

    @staticmethod
    def like(stored: Circuits | None, job: Job, request: Request, data: Any) -> "Effects":
        """With the settings of stored circuits, so that new ones compare. Without any, with the data's means."""
        if stored is None:
            return Effects(job, request, data)
        settings = stored.settings
        if settings.stand_in == "baseline" or settings.against == "chosen":
            raise InputError(
                "The stored circuits have a pair or a contrast for each sample. Give two such files."
            )
        request = replace(request, against=Request.of(against=settings.against).against)
        layers = stored.layers if settings.own_layers else None
        return Effects(job, request, stored.reference, steps=settings.steps, layers=layers)

    def of_samples(self, data: Any, edges: Any = False, **options: Any) -> Circuits:
        ids: list[str] = []
        found = self._run(data, ids, edges=edges, **options)
        return found.annotate(ids=ids) if ids else found

    def of_classes(self, data: Any, edges: Any = False) -> ClassCircuits:
        """Means by label, or else by target. A number of ``edges`` means those among each mean's strongest nodes."""
        labelled = isinstance(data, Data) and data.labelled and self.request.task == "classification"
        mean = "label" if labelled or self.request.target is LABEL else "target"
        if isinstance(edges, bool) or not labelled or self.baseline is not None:
            return self._run(data, [], mean=mean, edges=edges)
        means = self._run(data, [], mean=mean, edges=False)
        return ClassCircuits(
            {
                key: self._run(data.of_class(key), [], mean=mean, edges=circuit.top(edges))[key]
                for key, circuit in means.items()
            }
        )

    def faithfulness(self, data: Data, samples: int, **options: Any) -> Any:
        """Of the circuits of so many drawn samples."""
        batch = data.drawn(samples).samples.whole()
        x, both = self._placed(batch), dict[str, Any](batch_size=self.job.batch_size)
        if self.baseline is not None:
            both["baseline"] = self._placed(self.baseline.drawn(samples).samples.whole())
        target = batch.labels if self.request.target is LABEL else self.request.target
        model, settings = self.job.classifier.module, dict[str, Any](self._settings(), target=target)
        found = effpath.circuits(model, x, edges=False, **both, **settings)
        return effpath.faithfulness(model, x, found, **both, **options)

    def means(self) -> Any:
        """The library's ``reference=``. The means of data are worked out once."""
        if isinstance(self.reference, Data):
            loader = self._loader(self.reference.drawn(REFERENCE_SAMPLES), [], quiet=True)
            with evaluating(self.job.classifier.module) as model:
                self.reference = reference_of(model, loader, self.layers, Request.of(task=self.request.task))
        return self.reference

    def _run(self, data: Any, ids: list[str], **options: Any) -> Any:
        options |= self._settings()
        if not isinstance(data, Data):
            labelled = self.request.task == "classification" and can_count(data, self.request)
            if options["target"] is None and labelled:  # the gradients are of the loss against the labels
                options["target"] = LABEL
            found = effpath.circuits(data, **options)
        else:
            if self.baseline is not None:
                options["baseline"] = self._loader(self._paired(data), [], quiet=True)
            loader = self._loader(data, ids)
            found = effpath.circuits(
                self.job.classifier.module, loader, class_names=data.class_names, **options
            )
        self.reference = found.reference
        return found

    def _settings(self) -> dict[str, Any]:
        request = self.request
        return {
            "target": request.target,
            "against": request.against,
            "task": request.task,
            "positions": request.positions,
            "reference": self.means(),
            "steps": self.steps,
            "layers": self.layers,
        }

    def _paired(self, data: Data) -> Data:
        assert self.baseline is not None
        if (others := len(self.baseline.samples)) != len(data.samples):
            raise InputError(
                f"--baseline pairs each sample with one of its own, but has {others:,} for {len(data.samples):,}."
            )
        return self.baseline

    def _loader(self, data: Data, ids: list[str], *, quiet: bool = False) -> Iterator[tuple[Any, ...]]:
        for batch in self.job.batches(data, "circuits", quiet=quiet or self.quiet):
            ids += batch.ids
            plain = batch.labels is not None and self.request.task == "classification"
            yield (self._placed(batch), batch.labels) if plain else (self._placed(batch),)

    def _placed(self, batch: LoadedBatch) -> Any:
        if batch.skipped and self.baseline is not None:
            raise InputError(
                f"{batch.skipped[0].id} cannot be read, so --baseline cannot be paired. Remove its pair."
            )
        assert batch.x is not None
        return self.job.classifier.place(batch.x)
