"""Circuits from a recording, with no model at hand.

A recording holds the gradients of whatever ``backward()`` started from. They serve wherever that is, for each
sample, a multiple of the score that is asked for. Cross-entropy is one of the label's log odds.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from effpath.core.errors import MismatchError, NotRecordedError
from effpath.core.fingerprints import ModelId
from effpath.core.structure import tensors
from effpath.effects.activation_sites import Site, site_of
from effpath.effects.attribution import Attribution, matching
from effpath.effects.circuit import Circuit
from effpath.effects.circuit_data import CircuitSettings
from effpath.effects.circuit_sets import Circuits
from effpath.effects.live import CircuitJob
from effpath.effects.nodes import Wiring
from effpath.effects.passes import Layout
from effpath.effects.reference import Reference, means_over
from effpath.effects.stand_ins import StandIns, checked_reference
from effpath.recording.run import Batch, Run
from effpath.trace import Value
from effpath.walk.explained_score import explained_score
from effpath.walk.question import one_question
from effpath.walk.scores import before_closing, scores_value

_TOLERANCE = 1e-3


class _Recorded(NamedTuple):
    batch: Batch
    layout: Layout
    sites: list[Site]
    """With their values. A site's key names its call."""


def from_recording(run: Run, job: CircuitJob, baseline: Any, reference: Any) -> Iterator[Circuit]:
    if job.steps > 1 or job.edges or job.rule != "gradient":
        raise NotRecordedError(
            "steps=, rule= and edges= take more passes, so they need the model and not a recording."
        )
    if not isinstance(baseline, Run | None) or not isinstance(reference, Run | Reference | None):
        raise TypeError("For a recording, baseline= and reference= must be recordings too.")
    if isinstance(reference, Run):
        batches = ((each.layout, each.sites) for each in _batches(reference, job))
        fingerprint = str(reference.batches[0].fingerprint) if reference.batches else ""
        reference = means_over(batches, fingerprint, causal=job.request.task == "next-token")
    others, first = None if baseline is None else _batches(baseline, job), 0
    for each in _batches(run, job):
        if others is None:
            stand_ins = StandIns(
                reference=reference and checked_reference(reference, str(each.batch.fingerprint))
            )
        elif (other := next(others, None)) is None or other.batch.fingerprint != each.batch.fingerprint:
            raise MismatchError(
                f"The baseline has no batch {each.batch.number} from a model with the same weights."
            )
        else:
            stand_ins = StandIns({site.key: site.data for site in other.sites if site.data is not None})
        yield from _circuits(each, job, stand_ins, run.model_id(each.batch), first)
        first += each.layout.samples
    job.request.check_samples(first)


def _batches(run: Run, job: CircuitJob) -> Iterator[_Recorded]:
    for batch, tracer, output in run.traced_batches():
        trace, request = tracer.trace, job.request
        if trace.complete_from:
            raise NotRecordedError("This recording kept only its last layers. Record again without select=.")
        steps = list(trace.steps)
        layout = Layout(trace, scores_value(tracer, output, request.scores, None), request.per_token)
        if job.layers is None:
            found = (site_of((step.name, 0), step.output, [step], tracer) for step in steps)
            sites = [site for site in found if site and (site.kind != "embedding" or site.name in batch)]
        else:
            names = matching(job.layers, [name for name in batch.names if name in trace.outputs])
            values = {trace.outputs[name].base: name for name in batch.names if name in names}
            sites = [
                _named(values[step.output], step.output, tracer) for step in steps if step.output in values
            ]
        if len({site.name for site in sites}) < len(sites) or any(site.name not in batch for site in sites):
            raise NotRecordedError(
                "The recording has no call for each weighted layer, as for the steps of a recurrent layer. Name "
                "its modules with layers=."
            )
        for site in sites:
            site.data = tensors(batch[site.name].output)[0]
        yield _Recorded(batch, layout, sites)
        trace.release()


def _named(name: str, value: Value, tracer: Any) -> Site:
    site = site_of((name, 0), value, [value.step], tracer)
    site = site if site and site.kind == "head" else Site((name, 0), "channel", value, value.step)
    return replace(site, given_name=name)


def _circuits(
    recorded: _Recorded, job: CircuitJob, stand_ins: StandIns, model: ModelId, first: int
) -> Circuits:
    batch, layout, sites = recorded
    annotations = batch.annotations
    labels = annotations.get("labels")
    request, _, position = question = one_question(layout, job.request.part(first, layout.samples, labels))
    start, index = layout.scores, layout.score_index(position).flatten()
    if request.task != "regression":
        start, index = before_closing(start, index)
    layout.warn_if_coupled()
    explained = explained_score(start.at(index).view(layout.samples, -1), request)
    scale = _multiples(
        _gradient(batch, layout, start), index.view(layout.samples, -1), explained.seeds, first
    )

    wiring = Wiring(layout, sites)
    sums = Attribution(layout, wiring.with_units(), stand_ins, job.by_position)
    for site in sums.sites.values():
        try:
            sums.add(site.key, tensors(batch[site.name].grad_output)[0], keep=False)
        except NotRecordedError:
            if site.kind != "embedding" and site in wiring.leading:
                raise
    if not sums.effects:
        raise NotRecordedError("The recording has no weighted layer with a gradient before the scores.")
    sums.divide(scale)
    settings = CircuitSettings(
        model.name,
        model.fingerprint,
        max(layout.outputs, 2),
        job.request.contrast,
        stand_ins.kind,
        task=request.task,
        own_layers=job.layers is not None,
        architecture=model.architecture,
        reference=stand_ins.reference,
    )
    found = sums.circuits(
        wiring.units(sums.reached(), {}),
        settings,
        explained,
        key=batch.sample_keys.tolist(),
        position=question.positions,
    )
    return job.labelled(found, labels, annotations.get("ids"), first)


def _gradient(batch: Batch, layout: Layout, logits: Value) -> Tensor:
    """The recorded gradient of the logits or, if ``scores=`` picked them out, of what it picked them from."""
    for name, value in layout.trace.outputs.items():
        if value.base is logits.base and name in batch:
            return tensors(batch[name].grad_output)[0].reshape(-1)
    step = logits.step
    if step.kind not in ("view", "reshape", "gather"):
        raise NotRecordedError(
            "The recording has no gradient for what scores= computes. Let it only pick scores out."
        )
    whole = _gradient(batch, layout, step.inputs[0])
    if step.kind == "view":
        part = whole.as_strided(logits.shape, step.args["strides"], step.args["offset"])
    else:
        part = whole if step.kind == "reshape" else whole[step.args["index"].long()]
    if part.count_nonzero() < whole.count_nonzero():
        raise _other_score("other tokens or outputs too")
    return part.reshape(-1)


def _multiples(gradient: Tensor, index: Tensor, seeds: Tensor, first: int) -> Tensor:
    """For each sample, the multiple of its ``seeds`` that was recorded."""
    rows, seeds = gradient[index].double(), seeds.double()
    if rows.count_nonzero() < gradient.count_nonzero():
        raise _other_score("other tokens or outputs too")
    scale = (rows * seeds).sum(1) / seeds.square().sum(1)
    misfit = (rows - scale[:, None] * seeds).norm(dim=1)
    if len(odd := (~(misfit < _TOLERANCE * rows.norm(dim=1))).nonzero()):
        raise _other_score(f"something else for sample {first + int(odd[0])}")
    return scale


def _other_score(what: str) -> NotRecordedError:
    return NotRecordedError(
        f"The recorded gradients are not those of the score that is asked for: backward() started from {what}. "
        "After cross-entropy, pass its labels as target=, and compute it in float64 if predictions are all but "
        "certain. After a logit, pass its class as target=, with against=None."
    )
