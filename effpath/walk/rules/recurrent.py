"""The two sums of a recurrent layer: what a time step would write, and what the layer remembers."""

import torch

from effpath import kernels
from effpath.trace import Step
from effpath.trace.indexing import take
from effpath.walk.rules.registry import Critical, Links, rule


@rule("candidate")
def candidate(step: Step, critical: Critical) -> Links:
    """An activation of two terms: the input's, and the last state's times any reset gate."""
    if step.args["off"] is not None:
        critical = critical.some(critical.value != step.args["off"])
    *given, recurrent = step.inputs
    index, width, wide = critical.index, step.output.shape[-1], recurrent.shape[-1]
    row, column = index // width, index % width + step.args["start"]
    sources = [row * wide + column] * 2
    if step.args["rows"] is not None:
        sources[0] = take(step.args["rows"], row) * wide + column
    second = recurrent.at(sources[1])
    if step.args["reset"] is not None:
        second = second * take(step.args["reset"], index)
    first = given[0].at(sources[0]) if given else torch.zeros_like(second)
    which, side, term = kernels.backend(index).select_pair(first, second, critical.direction, critical.cut)
    source = torch.stack(sources, 1)[which, side]
    return Links(index[which], source, term, operand=side if given else None)


@rule("memory")
def memory(step: Step, critical: Critical) -> Links:
    """One sum over time: the first state and each step's write, as far as the later forget gates kept them.

    Choosing between "kept" and "written" one step at a time would follow whatever has piled up back to step 0.
    """
    first, *written = step.inputs
    index = critical.index
    gates = [each.step.args["gates"].to(index.device).index_select(1, index) for each in written]
    keep, write = torch.stack(gates, 2)
    kept = keep.flip(1).cumprod(1).flip(1)
    terms = torch.cat([first.at(index)[:, None].to(write), write], 1)
    terms[:, :-1] *= kept
    picked = critical.select_among(terms)
    target = index[picked.target]
    return Links(target, target, picked.contribution, operand=picked.source % terms.shape[1], distinct=True)
