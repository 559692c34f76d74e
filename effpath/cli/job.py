"""A command's model, data and method options, as the library's values."""

import os
from functools import cached_property
from pathlib import Path
from typing import Any

import click

from effpath.core.messages import InputError, warn
from effpath.core.selection import LastLayers, Relevance, Selection, chosen
from effpath.explaining.explainer import USUAL, Explainer
from effpath.explaining.samples import Samples, is_stored, origin_of, read
from effpath.extraction.live import check_stand_ins
from effpath.paths.batch import Origin
from effpath.sources.data import Data, load_data
from effpath.sources.models import LoadedModel, load_model
from effpath.walk.request import Request

_OF_DATA = ("inputs", "labels", "label_map", "limit", "batch_size", "workers")
_OF_SELECTION = ("select", "theta", "last_layers", "neurons", "rule", "synapses")


def opened(file: Path, *kinds: str) -> Any:
    """What a file of one of these kinds holds. It is closed when the command ends."""
    content = read(file, *kinds)
    click.get_current_context().call_on_close(content.close)
    return content


def _selection(select: str | None, theta: Any, last_layers: Any, **of_relevance: Any) -> Selection | None:
    """An option of one method chooses that method."""
    given = {name: value for name, value in of_relevance.items() if value is not None}
    by_walk, by_relevance = select == "walk" or theta or last_layers, select == "relevance" or given
    if by_walk and by_relevance:
        raise InputError(
            "--theta and --last-layers are for --select walk, and --neurons, --rule and --synapses for relevance."
        )
    if not by_walk:
        return Relevance(**given) if by_relevance else None
    return LastLayers(last_layers, chosen(theta, None)) if last_layers else chosen(theta, None)


class Job:
    """Its keywords are the options in ``options.model_and_data``, and any of those that say what is asked."""

    def __init__(self, **options: Any) -> None:
        self.given = dict(options)
        self._data_options = {name: options.pop(name) for name in _OF_DATA if name in options}
        against = options.pop("against", None)
        #: Keywords of ``explain`` and of ``Explainer.of``.
        self.asked: dict[str, Any] = {
            "select": _selection(**{name: options.pop(name, None) for name in _OF_SELECTION}),
            "against": {None: USUAL, "none": None}.get(against, against),
            "target": options.pop("target", None),
            "positions": options.pop("positions", None),
            "task": options["task"],
        }
        if (
            options["device"] == "cuda" and "LOCAL_RANK" in os.environ
        ):  # under torchrun, a GPU for each process
            options["device"] = f"cuda:{os.environ['LOCAL_RANK']}"
        self._model_options = options
        self._order: tuple[str, ...] = ()
        self._like: Origin | None = None

    @cached_property
    def model(self) -> LoadedModel:
        if self._model_options["model"] is None:
            raise InputError("This data needs a model to run through. Give --model.")
        return load_model(**self._model_options)

    def checkpoint(self, path: Path) -> LoadedModel | Path:
        """The model with other weights, or a file of its paths."""
        if is_stored(path):
            return path
        if self._model_options["model"] is None:
            raise InputError(f"The weights in {path} need a model. Give --model.")
        return load_model(**dict[str, Any](self._model_options, weights=path))

    def open(self, path: Path, *, labelled: bool = True) -> Samples:
        """``Data`` for the model, with its labels if ``labelled``; sample paths; or a recording."""
        if is_stored(path):
            return opened(self._whole(path), "sample_paths", "recording")
        return self.data(path, labelled=labelled)

    def data_or_file(self, path: Path, *, labelled: bool = True) -> Data | Path:
        return self._whole(path) if is_stored(path) else self.data(path, labelled=labelled)

    def data(self, path: Any, *, labelled: bool = True) -> Data:
        """For work that has to run the model."""
        if is_stored(path):
            raise InputError(f"{path} is one of effpath's own files. Give the samples to run the model on.")
        data = load_data(path, self.model, labelled=labelled, order=self._order, **self._data_options)
        self._order = self._order or data.samples.source.feature_columns
        if self.given.get("against") == "none" and "none" in data.class_names and data.task != "next-token":
            warn("--against none does not mean the class of that name. For that, give its index.")
        return data

    def stand_ins(self, path: Any) -> Data | None:
        """A reference or a baseline, if one is given."""
        return None if path is None else self.data(path, labelled=False)

    def follow(self, stored: Any) -> None:
        """Find paths as those in ``stored`` were found, so that they compare. Call it before ``open``."""
        self._like = origin_of(stored)
        if self._like.task != "classification":
            self._model_options["task"] = self._model_options["task"] or self._like.task

    def explainer(self, samples: Samples, **more: Any) -> Explainer:
        model = self.model if isinstance(samples, Data) else None
        return Explainer.of(model, samples, self._like, **self.asked | more)

    def path_finder(
        self, samples: Samples, reference: Any = None, baseline: Any = None, **more: Any
    ) -> Explainer:
        """For a command that finds only paths, where stand-ins are of use to relevance alone."""
        found = self.explainer(
            samples, reference=self.stand_ins(reference), baseline=self.stand_ins(baseline), **more
        )
        check_stand_ins(Request.of(select=found.select), found.baseline, found.reference)
        return found

    def _whole(self, stored: Path) -> Path:
        if self._data_options.get("limit"):
            raise InputError(f"--limit does not apply to {stored}, which is used whole. Leave it out.")
        return stored
