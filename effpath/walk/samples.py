"""Finding the samples of a trace: how many there are, and which of them each element belongs to.

The inputs suggest a few ways in which they could hold samples. Each guess is followed through the trace, and the
first under which the scores come out as one row for each sample is taken.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from effpath.core.errors import UnsupportedError
from effpath.trace import Step, Trace, Value
from effpath.trace.graph import MOVES, ancestors
from effpath.trace.samples import Placement, SampleLayout, by_rows, on_axis
from effpath.walk.rules.pointwise import no_rule
from effpath.walk.scores import SAY_WHICH


class SampleAxisGuess(NamedTuple):
    """So many samples along an axis of the inputs, or wherever ``of_input`` puts them."""

    samples: int
    axis: int = 0
    of_input: Callable[[Step], Placement | None] | None = None


def find_samples(trace: Trace, scores: Value, hidden: bool = False, per_token: bool = False) -> SampleLayout:
    """The samples of the steps that lead to ``scores`` or to a weighted layer.

    The scores are [sample, class], or [sample, position, class] if ``per_token``, or of any shape if ``hidden``.
    """
    weighted = (step.output for step in trace.steps if step.weighted)
    steps = ancestors(trace.steps, (scores, *weighted), followed_only=False)
    return _first_fitting(trace, steps, scores, hidden, per_token)


def recorded_samples(
    trace: Trace, scores: Value | None, hidden: bool = False, per_token: bool = False
) -> SampleLayout:
    """The samples of every step, for any model. Without scores, the guess that most layers bear out is taken."""
    if not trace.inputs:
        return SampleLayout.follow(trace.steps, 1)
    if scores is not None:
        with suppress(ValueError, UnsupportedError):
            return _first_fitting(trace, trace.steps, scores, hidden, per_token)
    sums = [step.output for step in trace.steps if step.weighted or _sums_rows(step) or "bag" in step.args]
    best = SampleLayout.follow(trace.steps, (*trace.inputs[0].shape, 1)[0])
    if all(each in best for each in sums) and "owners" not in trace.inputs[0].step.args:
        return best
    layouts = [best, *(SampleLayout.follow(trace.steps, *guess) for guess in _listed_guesses(trace, None))]
    if _is_packed(trace.inputs[0].step):
        return layouts[1]
    best = max(layouts, key=lambda layout: sum(each in layout for each in sums))
    one_graph = not best.listed and any(_sums_rows(each.step) and each not in best for each in sums)
    return SampleLayout.follow(trace.steps, 1) if one_graph else best


def _first_fitting(
    trace: Trace, steps: list[Step], scores: Value, hidden: bool, per_token: bool
) -> SampleLayout:
    if per_token and len(scores.shape) != 3:
        if len(scores.shape) == 2 and any(map(_sums_rows, steps)):  # the nodes of one graph
            return SampleLayout.follow(steps, 1)
        raise ValueError(
            f"A task on tokens needs scores [sample, position, class], and these have shape {scores.shape}."
        )
    failed = None
    for guess in _hidden_guesses(trace) if hidden or per_token else _row_guesses(trace, scores):
        layout = SampleLayout.follow(steps, *guess)
        if (coordinate := layout.strided.get(scores)) is None:
            if guess.axis == 0:
                failed = failed or layout
                if guess.of_input is None and _is_single_logit(trace, scores) and not hidden:
                    break  # these are not the classes of one sample
        elif hidden or per_token or coordinate.stride * layout.count == scores.size:
            return layout
    if failed:
        raise samples_lost(scores, failed)
    raise ValueError(
        f"The output is not class scores: its shape is {scores.shape}, for an input of "
        f"{trace.inputs[0].shape}. {SAY_WHICH}"
    )


def _is_single_logit(trace: Trace, scores: Value) -> bool:
    first = trace.inputs[0].shape
    return scores.shape == first[:1] and len(first) > 1 and "owners" not in trace.inputs[0].step.args


def _row_guesses(trace: Trace, scores: Value) -> Iterator[SampleAxisGuess]:
    """The guesses that fit scores [sample, class]. Flat scores are one for each sample, or one sample's classes."""
    shape = scores.shape
    if any(size != 1 for size in shape[2:]):
        return
    has_rows = len(shape) > 1 or _is_single_logit(trace, scores)
    for guess in _axis_guesses(trace):
        if guess.samples == shape[0] if has_rows else scores.size % guess.samples == 0:
            yield guess
    yield from _listed_guesses(trace, (*shape, 1)[0])
    if not has_rows or shape[0] == 1:
        yield SampleAxisGuess(1)


def _hidden_guesses(trace: Trace) -> Iterator[SampleAxisGuess]:
    """A hidden layer may keep several axes apart, where the model's output keeps only the samples'."""
    if (output := trace.outputs.get("")) is not None:
        steps = ancestors(trace.steps, [output], followed_only=False)
        for guess in _row_guesses(trace, output):
            coordinate = SampleLayout.follow(steps, *guess).strided.get(output)
            if coordinate and coordinate.stride * guess.samples == output.size:
                yield guess
                return
    yield from _axis_guesses(trace)
    yield from _listed_guesses(trace, None)
    yield SampleAxisGuess(1)


def _axis_guesses(trace: Trace) -> Iterator[SampleAxisGuess]:
    if not _is_packed(trace.inputs[0].step):
        yield from (SampleAxisGuess(samples, axis) for axis, samples in enumerate(trace.inputs[0].shape[:2]))


def _is_packed(step: Step) -> bool:
    return bool(step.args.get("packed"))


def _sums_rows(step: Step) -> bool:
    """Whether it could be a graph's: a sum of whole rows by index."""
    if step.kind != "indexed_sum" or "pixels" in step.args:
        return False
    return step.output.size == step.args["rows"][-1] * step.args["inner"]


def _listed_guesses(trace: Trace, samples: int | None) -> Iterator[SampleAxisGuess]:
    """Lists and packed sequences say where their samples are. Graphs and bags come with an index that does."""
    inputs = trace.inputs
    if (count := inputs[0].step.args.get("samples")) and samples in (None, count):
        yield SampleAxisGuess(count, 0, partial(_as_declared, count))
    tried: list[np.ndarray] = []
    for count, owners in _row_indices(trace, samples):
        if count > 1 and samples in (None, count) and not any(np.array_equal(owners, each) for each in tried):
            tried.append(owners)
            yield SampleAxisGuess(
                count, 0, partial(_as_indexed, count, [owners, *_edge_owners(inputs, owners)])
            )


def _row_indices(trace: Trace, samples: int | None) -> Iterator[tuple[int, np.ndarray]]:
    """Indices that could give the sample of each row of an input, each with its number of samples."""
    lengths = [each.shape[0] for each in trace.inputs if each.shape]
    for step in trace.steps:
        if "bag" in step.args:
            yield step.output.shape[0], step.args["bag"].cpu().numpy()
        elif step.kind == "input" and (index := _indices(step.output, 1)) is not None:
            rising = not index[0] and set(np.diff(index)) <= {0, 1}
            if lengths.count(len(index)) > 1 and (rising or samples):
                yield int(index.max()) + 1, index
        elif samples and _sums_rows(step) and step.args["rows"][0] in lengths:  # pooling over graphs
            pooled = step.args["source"] < step.args["rows"][0]
            if pooled.sum() == step.args["rows"][0]:
                yield step.args["rows"][-1], step.args["target"][pooled].cpu().numpy()


def _indices(value: Value, ndim: int) -> np.ndarray | None:
    """An input's content, if it is whole numbers from 0 up."""
    if value.data is None or len(value.shape) != ndim or not str(value.dtype).startswith("torch.int"):
        return None
    index = value.data.cpu().numpy().astype(np.int64)
    return index if index.min() >= 0 else None


def _edge_owners(inputs: list[Value], nodes: np.ndarray) -> Iterator[np.ndarray]:
    for value in inputs:
        if value.shape[:1] == (2,) and (edges := _indices(value, 2)) is not None and edges.max() < len(nodes):
            yield nodes[edges[0]]


def _as_declared(samples: int, step: Step) -> Placement | None:
    if step.args.get("samples") != samples:
        return on_axis(step.output.shape, samples, 0)
    return by_rows(step.output.shape, np.asarray(step.args["owners"]), samples)


def _as_indexed(samples: int, lists: list[np.ndarray], step: Step) -> Placement | None:
    """``lists`` are the owners of the nodes, and then of each kind of edge."""
    shape = step.output.shape
    if not step.output.dtype.is_floating_point:
        for edges in lists[1:]:
            if shape == (2, len(edges)):
                return by_rows(shape, edges, samples, axis=1)
    if (owners := next((each for each in lists if shape[:1] == each.shape), None)) is not None:
        return by_rows(shape, owners, samples)
    return on_axis(shape[:1], samples, 0) and on_axis(shape, samples, 0)


def samples_lost(value: Value, layout: SampleLayout) -> UnsupportedError:
    """The error for a path that enters ``value``, whose elements cannot be told apart by sample."""
    sound = layout if value not in layout else layout.strided
    while lost := [each for each in value.step.inputs if each not in sound]:
        value = lost[0]
    step = value.base.step
    before = step.inputs[0].step if step.inputs else step
    while before.kind in MOVES:  # the samples of an op with no rule are only a guess
        before = before.inputs[0].step
    if "unsupported" in (step.kind, before.kind):
        return no_rule(step if step.kind == "unsupported" else before)
    if step.kind == "input":
        return UnsupportedError(
            f"The path reaches {step.name!r}, of shape {step.output.shape}, which has no share for each of the "
            f"{layout.count} samples. If they all share it, give its position or keyword in shared=."
        )
    return mixes_samples(step)


def mixes_samples(step: Step) -> UnsupportedError:
    inputs = [each for each in _leading_to(step) if each.kind == "input" and each.output.size > 1]
    if _sums_rows(step):
        advice = 'If the rows are the nodes of one graph, pass task="tokens", with the nodes to explain as positions=.'
    elif len(inputs) > 1:
        advice = (
            "If all samples share an input, as images share prompts, give its position or keyword in shared=. "
            "Otherwise call effpath with one sample at a time."
        )
    else:
        advice = "Pass one sample at a time: batch_size=1."
    return UnsupportedError(
        f"Layer {step.name!r} mixes the samples of a batch, or shares a tensor among them, so its neurons belong "
        f"to no one sample. {advice}"
    )


def _leading_to(step: Step) -> set[Step]:
    found, waiting = {step}, [step]
    while waiting:
        fresh = {each.step for each in waiting.pop().inputs} - found
        found |= fresh
        waiting += fresh
    return found
