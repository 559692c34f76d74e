"""A command's model, data and method options, and the batches and paths that come of them."""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader
from tqdm import tqdm

from effpath.capture.running import ModelInputs, evaluating
from effpath.cli.stored import is_stored, of_rank, opened, origin_of
from effpath.core.class_indices import IGNORED, whole_numbers
from effpath.core.messages import InputError, note
from effpath.core.selection import LastLayers, chosen
from effpath.extraction.live import DEFAULT_MEMORY, Extractor
from effpath.extraction.recorded import from_recording
from effpath.paths.batch import Origin, checked_annotations
from effpath.paths.sample import SamplePaths
from effpath.sources.data import Data, load_data
from effpath.sources.data.labels import UnknownLabels, class_index
from effpath.sources.data.samples import LoadedBatch
from effpath.sources.models import LoadedModel, load_model
from effpath.walk.request import Request

#: As a request's target: each sample's own label.
LABEL = "label"


class Job:
    """Wherever it takes a path to samples, that is data for the model or one of effpath's own files."""

    def __init__(
        self,
        *,
        model: str | None,
        batch_size: int,
        workers: int,
        device: str,
        theta: float | None = None,
        last_layers: int | None = None,
        against: str | None = None,
        **options: Any,
    ) -> None:
        self._model, self.batch_size, self._workers = model, batch_size, workers
        if device == "cuda" and "LOCAL_RANK" in os.environ:  # under torchrun, a GPU for each process
            device = f"cuda:{os.environ['LOCAL_RANK']}"
        self._data_options = {name: options.pop(name) for name in ("inputs", "labels", "label_map", "limit")}
        self._model_options: dict[str, Any] = options | {"device": device}
        self._against = against
        self._order: tuple[str, ...] = ()
        self._followed: Origin | None = None
        self._select = None if theta is None else chosen(theta, None)
        if last_layers is not None:
            self._select = LastLayers(last_layers, chosen(theta, None))

    @cached_property
    def classifier(self) -> LoadedModel:
        if self._model is None:
            raise InputError("This data needs a model to run through. Give --model.")
        return load_model(self._model, **{k: v for k, v in self._model_options.items() if v is not None})

    def open(self, path: Path, *, labelled: bool = True) -> Any:
        """``Data`` for the model, with its labels if ``labelled``; ``SamplePaths``; or a recording."""
        if not is_stored(path):
            data = load_data(
                path, self.classifier, labelled=labelled, order=self._order, **self._data_options
            )
            self._order = self._order or data.samples.source.feature_columns
            return data
        if self._data_options["limit"]:
            raise InputError(f"--limit does not apply to {path}, which is used whole. Leave it out.")
        return opened(path, "sample_paths", "recording")

    def open_any(self, path: Path) -> Any:
        """A set that may come from other classes than the model's."""
        try:
            return self.open(path)
        except UnknownLabels:
            note(f"The labels of {path} are not the model's classes, so it is used without them.")
            return self.open(path, labelled=False)

    def data(self, path: Path, *, labelled: bool = True) -> Data:
        """For work that has to run the model."""
        if is_stored(path):
            raise InputError(f"{path} is one of effpath's own files. Give the samples to run the model on.")
        return self.open(path, labelled=labelled)

    def follow(self, stored: Any) -> None:
        """Find paths as those in ``stored`` were found, so that they compare. Call it before ``open``."""
        self._followed = origin = origin_of(stored)
        if self._select not in (None, origin.select):
            raise InputError(
                f"The stored paths have been selected already, by {origin.select}. "
                "Leave out --theta and --last-layers."
            )
        if self._model_options["task"] not in (None, origin.task):
            raise InputError(f"The stored paths are for --task {origin.task}. Leave out --task.")
        self._select = origin.select
        if origin.task != "classification":
            self._model_options["task"] = origin.task

    def request(
        self, data: Any, *, usual: str | None = None, target: str | None = None, **more: Any
    ) -> Request:
        """What the options ask of ``data``. The contrast is ``usual`` if neither they nor stored paths name one."""
        if isinstance(data, SamplePaths) and self._followed is None:
            self.follow(data)
        names = data.class_names or ()
        against: Any = {None: usual, "none": None}.get(self._against, self._against)
        if against not in (None, "rest", "runner-up"):
            against = class_index(against, names)
        if self._followed is not None:
            if self._against is not None and against != self._followed.against:
                raise InputError(
                    "The stored paths have another contrast, and say which. Leave out --against."
                )
            against, more["direction"] = self._followed.against, self._followed.direction
            if against == "chosen" and not isinstance(data, SamplePaths):
                raise InputError(
                    "The stored paths are each against a class of their own, so no others can be found like them."
                )
        to_labels = target == LABEL and LABEL not in names
        request = Request.of(
            select=self._select,
            against=None if against == "chosen" else against,
            target=None if target is None or to_labels else class_index(target, names),
            task=self._task(data),
            **more,
        )
        if not to_labels:
            return request
        if isinstance(data, Data) and not data.labelled:
            raise InputError(
                "--target label needs labels. Sort pictures into class folders, or give --labels."
            )
        return replace(request, ranks=(None,), target=LABEL)

    def _task(self, data: Any) -> str:
        if isinstance(data, Data):
            return data.samples.task
        return self._model_options["task"] or getattr(data, "provenance", {}).get("task", "classification")

    def loader(self, data: Data, collate: Callable[[Any], Any]) -> DataLoader[Any]:
        return DataLoader(data.samples, self.batch_size, collate_fn=collate, num_workers=self._workers)

    def batches(self, data: Data, title: str, *, quiet: bool = False) -> Iterator[LoadedBatch]:
        with tqdm(desc=title, total=len(data.samples), unit="sample", disable=quiet) as bar:
            for batch in self.loader(data, data.samples.collate):
                data.samples.name_skipped(batch)
                if batch.x is not None:
                    yield batch
                bar.update(len(batch.ids) + len(batch.skipped))

    def paths(
        self, data: Any, request: Request, *, quiet: bool = False, shown: bool = True
    ) -> Iterator[list[SamplePaths]]:
        """Batch after batch, the paths of each rank. Stored paths come as they are, and may lack a rank."""
        if isinstance(data, SamplePaths):
            yield [of_rank(data, rank or 1) for rank in request.ranks]
        elif isinstance(data, Data):
            yield from self._extracted(data, request, quiet, shown)
        else:
            found = from_recording(
                data, request, lambda each: _aimed(request, each.annotations.get("labels"))
            )
            for ranks in tqdm(found, "extract", len(data.batches), unit="batch", disable=quiet):
                yield [SamplePaths([each]) for each in ranks]

    def _extracted(
        self, data: Data, request: Request, quiet: bool, shown: bool
    ) -> Iterator[list[SamplePaths]]:
        with evaluating(self.classifier.module) as module:
            extractor, first = Extractor(module, request, None, DEFAULT_MEMORY), 0
            for batch in self.batches(data, "extract", quiet=quiet):
                about = checked_annotations(len(batch.ids), None, **data.annotations(batch, shown=shown))
                extractor.request = replace(
                    _aimed(request, batch.labels), positions=tagged_positions(request, batch)
                )
                by_rank = zip(*extractor(ModelInputs.of(batch.x)))
                yield [
                    SamplePaths(part.numbered_from(first).annotated_by_sample(about, first) for part in parts)
                    for parts in by_rank
                ]
                first += len(batch.ids)


def _aimed(request: Request, labels: Any) -> Request:
    if request.target is not LABEL:
        return request
    if labels is None:
        raise InputError("--target label needs labels, and the recording has none.")
    return replace(request, target=whole_numbers(labels, "label"))


def tagged_positions(request: Request, batch: LoadedBatch) -> Any:
    """The positions to explain. Unless some were named, a tagger's are the tokens that have a label."""
    if request.positions is None and request.task == "tokens" and batch.labels is not None:
        return batch.labels != IGNORED
    return request.positions
