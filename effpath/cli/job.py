"""A command's model and data options, and the batches and paths that come of them."""

import math
import os
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader
from tqdm import tqdm

from effpath.capture.running import ModelInputs, evaluating
from effpath.cli.accuracy import Accuracy
from effpath.cli.data import Data, load_data
from effpath.cli.data.samples import Batch, Samples
from effpath.cli.messages import InputError, warn
from effpath.cli.models import Classifier, load_classifier
from effpath.cli.stored import is_stored, of_rank, opened
from effpath.core.selection import Selection, chosen
from effpath.extraction.live import DEFAULT_MEMORY, Extractor
from effpath.extraction.recorded import from_recording
from effpath.paths.classes import ClassPaths
from effpath.paths.counts import checked_units
from effpath.paths.layers import UNITS, Unit
from effpath.paths.sample import SamplePaths
from effpath.profiling.parts import Parts
from effpath.profiling.profile import profile
from effpath.profiling.team import Team
from effpath.store.files import IfExists
from effpath.walk.request import Request


class Job:
    """Wherever it takes a path to samples, that is data for the model or one of effpath's own files."""

    def __init__(
        self, *, model: str | None, batch_size: int, workers: int, device: str, **options: Any
    ) -> None:
        self._model, self._batch_size, self._workers = model, batch_size, workers
        if device == "cuda" and "LOCAL_RANK" in os.environ:  # under torchrun, a GPU for each process
            device = f"cuda:{os.environ['LOCAL_RANK']}"
        self._data_options = {name: options.pop(name) for name in ("inputs", "labels", "label_map", "limit")}
        self._model_options: dict[str, Any] = options | {"device": device}

    @cached_property
    def classifier(self) -> Classifier:
        if self._model is None:
            raise InputError("This data needs a model to run through. Give --model.")
        return load_classifier(self._model, **self._model_options)

    def open(self, path: Path, *, labelled: bool = True) -> Any:
        """``Data`` for the model, with its labels if ``labelled``; ``SamplePaths``; or a recording."""
        if not is_stored(path):
            return load_data(path, self.classifier, labelled=labelled, **self._data_options)
        if self._data_options["limit"]:
            raise InputError(f"--limit does not apply to {path}, which is used whole. Leave it out.")
        return opened(path, "sample_paths", "recording")

    def units(self, data: Any) -> tuple[Unit, ...]:
        """The units that compare across all of the data. Positions do not, between texts."""
        varies = data.samples.preprocessing.tokenizer if isinstance(data, Data) else _first(data)["tokens"]
        return ("weight", "channel") if varies is not None else UNITS

    def has_labels(self, data: Any) -> bool:
        return data.labelled if isinstance(data, Data) else _first(data)["labels"] is not None

    def batches(self, data: Data, title: str, *, quiet: bool = False) -> Iterator[Batch]:
        with tqdm(desc=title, total=len(data.samples), unit="sample", disable=quiet) as bar:
            for batch in self._loader(data, data.samples.collate):
                data.samples.name_skipped(batch)
                if batch.x is not None:
                    yield batch
                bar.update(len(batch.ids) + len(batch.skipped))

    def annotations(self, data: Data, batch: Batch) -> dict[str, Any]:
        assert batch.x is not None
        preprocessing = data.samples.preprocessing
        shown = {"thumbnails": preprocessing.thumbnails(batch.x), "tokens": preprocessing.tokens(batch.x)}
        return shown | {"labels": batch.labels, "ids": batch.ids, "class_names": data.class_names}

    def paths(
        self,
        data: Any,
        select: Selection | None,
        ranks: Sequence[int] = (1,),
        target: int | None = None,
        *,
        quiet: bool = False,
    ) -> Iterator[list[SamplePaths]]:
        """Batch after batch, the paths of each rank. Stored paths come as they are, and may lack a rank."""
        if isinstance(data, SamplePaths):
            yield [of_rank(data, rank) for rank in ranks]
            return
        request = Request(chosen(None, select), tuple(ranks) if target is None else (None,), target)
        if not isinstance(data, Data):
            for found in tqdm(
                from_recording(data, request), "extract", len(data.batches), unit="batch", disable=quiet
            ):
                yield [SamplePaths([each]) for each in found]
            return
        with evaluating(self.classifier.module) as module:
            extractor = Extractor(module, request, None, DEFAULT_MEMORY)
            for batch in self.batches(data, "extract", quiet=quiet):
                annotations = self.annotations(data, batch)
                yield [
                    SamplePaths(parts).annotate(**annotations)
                    for parts in zip(*extractor(ModelInputs.of(batch.x)))
                ]

    def profile(
        self, data: Any, select: Selection | None, units: Sequence[Unit], out: Path, if_exists: IfExists
    ) -> ClassPaths:
        options: dict[str, Any] = {"select": select, "units": units or self.units(data)}
        options |= {"out": out, "if_exists": if_exists}
        if not self.has_labels(data):
            raise InputError(
                "The samples have no labels. Sort pictures into class folders, or give --labels."
            )
        if isinstance(data, SamplePaths):
            if select is not None:
                raise InputError(
                    "Stored paths have been selected already. Leave out --theta and --last-layers."
                )
            classes = _counted(data, options["units"], out, if_exists)
        elif not isinstance(data, Data):
            classes = profile(data, **options)
        else:
            loader = self._loader(data, partial(_labelled, data.samples))
            classes = profile(self.classifier.module, loader, class_names=data.class_names, **options)
            if skipped := len(data.samples) - int(classes.seen.sum()):
                warn(f"{skipped:,} of {len(data.samples):,} samples could not be read, and were left out.")
        seen = int(classes.seen.sum())
        Accuracy(len(classes), seen, seen, int(classes.samples.sum())).checked()
        return classes

    def _loader(self, data: Data, collate: Any) -> DataLoader[Any]:
        return DataLoader(data.samples, self._batch_size, collate_fn=collate, num_workers=self._workers)


def _first(stored: Any) -> dict[str, Any]:
    """The first labels and tokens of sample paths or a recording, or None for each that it lacks."""
    if not len(stored if isinstance(stored, SamplePaths) else stored.batches):
        raise InputError("The file holds no samples. Write it again from some data.")
    if isinstance(stored, SamplePaths):
        return {"labels": stored[0].label, "tokens": stored[0].tokens}
    return {name: stored.batches[0].annotations.get(name) for name in ("labels", "tokens")}


def _counted(paths: SamplePaths, units: Sequence[Unit], out: Path, if_exists: IfExists) -> ClassPaths:
    """What ``profile`` would give for the samples of stored paths."""
    batches = [batch for batch in paths.batches if batch.origin.rank == 1]
    if not batches:
        raise InputError("Class paths count paths of rank 1, and the file has none. Extract with --rank 1.")
    parts = Parts(checked_units(units), out, if_exists, Team(shard=False), math.inf, DEFAULT_MEMORY)
    for batch in tqdm(batches, "profile", unit="batch"):
        parts.offer(batch.samples.key.tolist(), partial(list, [batch]))
    return parts.finish()


def _labelled(samples: Samples, items: Any) -> tuple[Any, Any] | None:
    batch = samples.collate(items)
    samples.name_skipped(batch)
    return None if batch.x is None else (batch.x, batch.labels)
