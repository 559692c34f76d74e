"""Sums whose terms are listed by index: messages in a graph, routed tokens, sparse products."""

import torch

from effpath.trace import Step
from effpath.walk.rules.registry import Critical, Links, as_computed, rule


@rule("indexed_sum")
def indexed_sum(step: Step, critical: Critical) -> Links:
    """Tensors count as [outer, row, ``inner``]. Entry k adds ``share[k]`` of row ``source[k]`` to ``target[k]``.

    Source rows count through the operands in turn.
    """
    device, inner, (*sizes, rows) = critical.index.device, step.args["inner"], step.args["rows"]
    target, source, share = (step.args[name].to(device) for name in ("target", "source", "share"))
    operands = [as_computed(each, step).to(device) for each in step.inputs]
    values = torch.cat(
        [each.reshape(step.output.size // rows // inner, size, inner) for each, size in zip(operands, sizes)],
        1,
    )
    order = (target * sum(sizes) + source).argsort()
    counts = torch.bincount(target, minlength=rows)
    outer, row, column = (
        critical.index // (rows * inner),
        critical.index // inner % rows,
        critical.index % inner,
    )
    degree, first = counts[row], (counts.cumsum(0) - counts)[row]

    found = [(row[:0], row[:0], values.new_empty(0))]
    narrower, width, widest = 0, 32, int(degree.max())
    while narrower < widest:  # neurons of like degree go together, so that one hub does not widen every row
        mine = ((degree > narrower) & (degree <= width)).nonzero()[:, 0]
        if len(mine):
            place = torch.arange(min(width, widest), device=device)
            entry = order[(first[mine, None] + place).clamp_(max=len(order) - 1)]
            terms = values[outer[mine, None], source[entry], column[mine, None]] * share[entry].to(values)
            picked = critical.some(mine).select_among(terms.where(place < degree[mine, None], 0))
            found.append((mine[picked.target], source[entry.flatten()[picked.source]], picked.contribution))
        narrower, width = width, 4 * width
    neuron, chosen, contribution = map(torch.cat, zip(*found))
    neuron, by_neuron = neuron.sort(stable=True)
    chosen = chosen[by_neuron]
    operand = (chosen >= sizes[0]).long()
    within = outer[neuron] * chosen.new_tensor(sizes)[operand] + chosen - operand * sizes[0]
    return Links(
        critical.index[neuron], within * inner + column[neuron], contribution[by_neuron], operand=operand
    )
