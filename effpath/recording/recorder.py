"""The observer behind ``record``: it makes a batch of each forward pass, and stores what comes of it."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from effpath.capture.forward import Call, ForwardPass, Observer
from effpath.capture.names import children
from effpath.capture.tracer import Tracer
from effpath.core import structure
from effpath.core.errors import NotRecordedError, UnsupportedError
from effpath.core.fingerprints import ModelId, model_fingerprint
from effpath.core.heap import Heap
from effpath.core.inputs import input_tensors
from effpath.paths.batch import PathBatch, checked_annotations
from effpath.paths.sample_files import encode_annotations, encode_batch, encode_samples
from effpath.recording.backward import BatchGradients, ParameterGradients, PassNumbers
from effpath.recording.batch import Batch, paths_group
from effpath.recording.calls import RecordedCall
from effpath.recording.contents import Contents
from effpath.recording.hooked_walk import HookedWalk, Requests
from effpath.recording.layer_choice import Choice
from effpath.recording.manifest import ForwardGroup, SeenCall
from effpath.recording.open_batch import OpenBatch
from effpath.recording.placements import Placements
from effpath.store.files import json_array
from effpath.trace import Trace, Value
from effpath.trace.samples import SampleLayout
from effpath.walk.batch_walks import BatchWalks
from effpath.walk.path_warnings import PathWarnings
from effpath.walk.plan import DataReleasedError, Plan
from effpath.walk.request import Request
from effpath.walk.sample_digests import input_keys
from effpath.walk.samples import recorded_samples
from effpath.walk.scores import scores_value


@dataclass(frozen=True)
class Settings:
    """What ``record`` was asked to keep."""

    choice: Choice
    request: Request
    ranked: bool
    """Whether ``rank=`` was given."""
    gradients: bool
    paths: bool
    on_backward: Callable[[RecordedCall], Any] | None

    @property
    def hooks_gradients(self) -> bool:
        return self.gradients or self.on_backward is not None


@dataclass
class _CurrentBatch:
    """The latest forward pass."""

    number: int
    outermost: str
    """The name of the module that was called from outside."""
    part: str | None
    """That name, unless the module stands for the model."""
    keeps_trace: bool
    fingerprint: str | None
    gradients: BatchGradients
    walk: HookedWalk | None
    calls: OpenBatch
    inputs: tuple[Any, Any] = field(default_factory=lambda: ((), {}))


class Recorder(Observer):
    def __init__(self, model: nn.Module, contents: Contents, settings: Settings) -> None:
        self._model, self._contents, self._store, self._settings = model, contents, contents.store, settings
        self._requests, self._warnings = Requests(settings.request, settings.ranked), PathWarnings()
        self._parameters, self._heap = ParameterGradients(), Heap()
        self._pass: _CurrentBatch | None = None
        self._live_batches: dict[str | None, int] = {}
        self._stored_paths: dict[str, PathBatch] = {}
        """The paths of the model's latest batch by their group, for ``annotate`` to label."""
        self._classes: int | None = None

    @contextmanager
    def running(self) -> Iterator[None]:
        self._contents.recorder = self
        try:
            yield
            self.finish_walk()
        finally:
            self._contents.recorder = None
            self._close_pass()
            self._parameters.close()

    def warn(self, stacklevel: int) -> None:
        """Once the recording is safe: say what may not be as the user meant it."""
        self._settings.choice.warn_of_unmet(stacklevel + 1)
        self._warnings.warn(stacklevel + 1)
        try:
            self._settings.request.check_samples(self._requests.samples)
        except ValueError as error:
            warnings.warn(f"{error} The first of them were used.", stacklevel=stacklevel)

    # The forward pass

    def prepare(self, call: Call) -> None:
        self.finish_walk()
        self._close_pass()
        self._parameters.forget()
        settings, number = self._settings, self._contents.index.count
        part = None if _stands_for(call.module, self._model) else call.name
        self._contents.live.pop(self._live_batches.pop(part, -1), None)
        keeps_trace, walks = part is None and settings.choice.everything, part is None and settings.paths
        gradients = BatchGradients(self, number, self._parameters)
        self._pass = _CurrentBatch(
            number,
            call.name,
            part,
            keeps_trace,
            model_fingerprint(self._model)
            if keeps_trace or walks
            else None,  # before batch norm's buffers change
            gradients,
            HookedWalk(gradients.hooks) if walks else None,
            OpenBatch(gradients, self._parameters if settings.hooks_gradients else None),
        )
        if settings.hooks_gradients and torch.is_grad_enabled():
            _make_differentiable(call)

    def _close_pass(self) -> None:
        """The batch is no longer the latest. Its gradients may still come, but its walk is over."""
        if (current := self._pass) is not None:
            self._pass = None
            current.gradients.hooks.release_leaves()
            if current.walk:
                current.walk.cancel()

    @property
    def _current(self) -> _CurrentBatch:
        assert self._pass is not None
        return self._pass

    def tracer(self) -> Tracer | None:
        request = self._settings.request
        if self._current.keeps_trace:
            return Tracer(window=request.select.depth if request.start is None else None)
        return Tracer() if self._current.walk else None

    def wants(self, call: Call) -> bool:
        current = self._current
        return call in current.calls.seen or call in self._settings.choice or call.name == current.outermost

    def enter(self, forward: ForwardPass, call: Call) -> None:
        current, listed = self._current, True
        if call.name == current.outermost:
            current.inputs = _held_inputs(forward.tracer, call)
            listed = call in self._settings.choice
        if listed or current.keeps_trace:
            current.calls.enter(forward.tracer, call, listed)

    def leave(self, forward: ForwardPass, call: Call) -> None:
        current = self._current
        if call in current.calls.seen:
            current.calls.leave(forward.tracer, call)
            if current.keeps_trace and forward.tracer.trace.complete_from:
                current.calls.drop_before(forward.tracer.trace.complete_from)

    def ran(self, forward: ForwardPass, call: Call) -> None:
        if walk := self._current.walk:
            walk.follow(call)

    def finish(self, forward: ForwardPass, output: Any) -> None:
        tracer, current = forward.tracer, self._current
        inputs, current.inputs = current.inputs, ((), {})
        if current.part is None or current.calls.seen:  # a part with none of the chosen layers is no batch
            scores, keys = self._store_forward(tracer, inputs, output)
            if current.walk and scores:
                self._begin_walk(current.walk, tracer, scores, keys)
                if any(each.requires_grad for each in structure.tensors(output)):
                    tracer.memory.protect_all()  # an optimiser may step, or a buffer be reused, before it ends
                else:
                    self.finish_walk()
        if not current.walk:
            tracer.trace.release()
        self._heap.tidy()

    def _store_forward(self, tracer: Tracer, inputs: Any, output: Any) -> tuple[Value | None, np.ndarray]:
        """Make the pass a batch of the run. Give its scores, if it has any, and its samples' keys."""
        current, group = self._current, ForwardGroup()
        calls, live = current.calls.finish(output)
        if current.keeps_trace:
            group.add_trace(tracer, output)
            if current.outermost in calls:  # a wrapped model's arguments are found under the model's name too
                calls.setdefault("", calls[current.outermost].unlisted())
        scores = self._scores(tracer, output)
        layout, keys = self._samples(tracer.trace, scores, inputs)
        group.add_calls(calls, Placements(layout), current.part)
        items = group.items | {"fingerprint": json_array(current.fingerprint), "sample_keys": keys}
        self._store.put(f"batches/{current.number}/forward", items, group.recurring, current.part or "")
        self._contents.index.count += 1
        current.gradients.stored = True
        self._contents.live[current.number], self._live_batches[current.part] = live, current.number
        self._keep_templates(calls)
        if current.part is None:
            self._stored_paths = {}
        return scores, keys

    def _scores(self, tracer: Tracer, output: Any) -> Value | None:
        request = self._settings.request
        where = (request.scores, request.start) if self._current.part is None else (None, None)
        try:
            return scores_value(tracer, output, *where)
        except (ValueError, UnsupportedError):
            if self._current.walk:
                raise
            return None  # a model need not be a classifier to be recorded

    def _samples(self, trace: Trace, scores: Value | None, inputs: Any) -> tuple[SampleLayout, np.ndarray]:
        given, request = structure.tensors(inputs), self._settings.request
        if given and not trace.inputs and given[0].shape[:1] == (0,):
            return SampleLayout.follow([], 0), np.empty(0, np.uint64)
        layout = recorded_samples(trace, scores, request.start is not None, request.per_token)
        return layout, input_keys(inputs, layout)

    def _keep_templates(self, calls: dict[str, SeenCall]) -> None:
        for name, seen in calls.items():
            for side, snapshot in seen.sides().items():
                if not isinstance(snapshot.template, Tensor):
                    self._contents.templates[name, side] = snapshot.plain, snapshot.template

    # Paths

    def explaining(self, given: dict[str, Any]) -> AbstractContextManager[None]:
        if not self._settings.paths:
            raise ValueError("run.explaining says which paths to select. Pass paths=True to effpath.record.")
        return self._requests.explaining(given)

    def _begin_walk(self, walk: HookedWalk, tracer: Tracer, scores: Value, keys: np.ndarray) -> None:
        request = self._requests.for_next(len(keys))
        try:
            plan = Plan(tracer.trace, scores, request.select, request.start is not None, request.per_token)
        except DataReleasedError:
            raise UnsupportedError(
                "The last layers that ran do not lead to the scores, or hold NaN. Record with layers='*', "
                "which keeps every layer."
            ) from None
        walks = BatchWalks(plan, request)
        self._classes = walks.classes
        known = self._contents.provenance
        model = ModelId(known["model"], str(self._current.fingerprint), known["architecture"])
        walk.begin(walks, tracer.trace, model, keys)

    def finish_walk(self, batch: int | None = None) -> None:
        """Finish the latest batch's walk and store its paths, unless that is done or ``batch`` is another."""
        current = self._pass
        if current is None or current.walk is None or batch not in (None, current.number):
            return
        found = {
            paths_group(current.number, rank, piece): paths
            for rank, pieces in enumerate(current.walk.finish())
            for piece, paths in enumerate(pieces)
        }
        annotations = Batch(self._contents, current.number).annotations if found else {}
        for group, paths in reversed(found.items()):  # the first group says that all are there
            self._store.put(group, encode_batch(paths.annotated_by_sample(annotations)))
            self._warnings.note(paths)
        self._stored_paths |= found

    def annotate(self, given: dict[str, Any], class_names: Sequence[str] | None) -> None:
        names = checked_annotations(0, self._classes, class_names=class_names).get("class_names")
        if names and names != self._contents.class_names:
            self._store.put("meta", {"class_names": json_array(names)})
        if not given:
            return
        if not self._contents.index.count:
            raise NotRecordedError("There is no batch to annotate yet: call the model first.")
        batch = Batch(self._contents, self._contents.index.main()[-1])
        merged = batch.annotations | checked_annotations(batch.samples, self._classes, **given)
        for group, paths in self._stored_paths.items():
            self._store.put(group, encode_samples(paths.annotated_by_sample(merged)))
        merged.pop("class_names", None)
        self._store.put(f"batches/{batch.number}/annotations", encode_annotations(merged))

    # The backward pass

    def is_open(self) -> bool:
        return self._contents.recorder is self

    def call_passed(self, batch: int, call: str, gradients: dict[str, Tensor]) -> None:
        if self._settings.on_backward:
            self._settings.on_backward(
                RecordedCall(self._contents, call, Batch(self._contents, batch), gradients)
            )

    def backward_ended(self, batch: int, gradients: dict[str, Tensor], numbers: PassNumbers) -> None:
        if self._settings.gradients and gradients:
            items: dict[str, Any] = gradients | {"backward": np.array(numbers.latest)}
            if numbers.earlier is not None:
                items["earlier"] = json_array(numbers.earlier)
            self._store.put(f"batches/{batch}/gradients", items, gradients)
        self.finish_walk(batch)


def _stands_for(module: nn.Module | None, model: nn.Module) -> bool:
    """Whether it is the model, or a network that the model does nothing but wrap, as an adapter's does."""
    inner = children(model)
    if module is model or len(inner) != 1 or next(model.parameters(recurse=False), None) is not None:
        return module is model
    return bool(children(inner[0][1])) and _stands_for(module, inner[0][1])


def _held_inputs(tracer: Tracer, call: Call) -> tuple[Any, Any]:
    """The arguments as they are now. A model may put other tensors into a graph object, so those are taken out."""
    given: Any = call.args, call.kwargs
    if not structure.tensors(given) and (
        within := input_tensors((call.args, dict(sorted(call.kwargs.items()))))
    ):
        given = within, {}
    return structure.map_tensors(tracer.memory.hold, given)


def _make_differentiable(call: Call) -> None:
    """Pass inputs that require a gradient, so that the first layer and frozen layers get theirs."""

    def differentiable(tensor: Tensor) -> Tensor:
        if tensor.requires_grad or not tensor.is_floating_point():
            return tensor
        return tensor.clone().requires_grad_().clone()  # no leaf, since the model may change it in place

    others = {name: item for name, item in call.kwargs.items() if "mask" not in name}
    call.args, others = structure.map_once(differentiable, (call.args, others))
    call.kwargs = call.kwargs | others
