"""Fused attention: a sum over the values, with the probabilities as weights."""

import math

import torch
from torch import Tensor

from effpath.trace import Step
from effpath.walk.rules.contractions import contract
from effpath.walk.rules.registry import Critical, Links, as_computed, rule


@rule("attention")
def attention(step: Step, critical: Critical) -> Links:
    values = as_computed(step.inputs[0], step)
    weights = _probabilities(step)
    *batch, queries, _ = step.output.shape
    weights = weights.expand(*batch, queries, -1)
    if step.args["grouped"]:  # the query heads that share a value head act as more queries of that head
        weights = weights.reshape(*batch[:-1], values.shape[-3], -1, weights.shape[-1])
    n = len(batch)
    query, key, feature = n, n + 1, n + 2
    labels = (
        [*range(n + 2 - values.ndim, n), key, feature],
        [*range(n), query, key],
        [*range(n), query, feature],
    )
    picked = contract(critical, values, weights, labels)
    return Links(picked.target, picked.source, picked.contribution)


def _probabilities(step: Step) -> Tensor:
    """What the fused kernel never writes out."""
    query, key = (as_computed(step.args[name], step) for name in ("query", "key"))
    if step.args["grouped"]:
        key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
    scores = (query * step.args["scale"]) @ key.mT
    mask = step.args["mask"]
    if step.args["causal"]:
        later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu_(1)
        scores.masked_fill_(later, -math.inf)
    if mask is None:
        return scores.softmax(-1)
    scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    return scores.softmax(-1).nan_to_num_(0).to(query.dtype)  # a query that may see no key gives zeros
