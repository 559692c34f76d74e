"""A digest of each sample's inputs, by which a class path recognises its own members."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
import xxhash

from effpath.core.fingerprints import raw_bytes, sample_keys
from effpath.core.inputs import input_tensors, is_numbers, leaves
from effpath.trace.samples import SampleLayout


def input_keys(inputs: tuple[Any, Any], layout: SampleLayout) -> np.ndarray:
    """64 bits for each sample, from the model's arguments and keywords. They do not depend on the rest of the batch."""
    if layout.listed:
        return _listed_keys(layout)
    if not input_tensors(inputs):  # the model made its own tensors
        inputs = [torch.from_numpy(np.array(each)) for each in leaves(inputs) if is_numbers(each)], {}
    return sample_keys(*inputs, layout.count, layout.axis)


def _listed_keys(layout: SampleLayout) -> np.ndarray:
    keys = [0] * layout.count
    inputs = [value for value in (*layout.strided, *layout.indexed) if value.step.kind == "input"]
    for place, value in enumerate(sorted(inputs, key=lambda each: each.step.index)):
        owners, flat = layout.owners(value), value.dense().cpu().reshape(-1)
        shares = flat[owners.argsort(stable=True)].split(owners.bincount(minlength=layout.count).tolist())
        counts_rows = place and flat.dtype in (torch.int32, torch.int64) and "owners" not in value.step.args
        for sample, share in enumerate(shares):
            if len(share):  # edges and offsets count from the start of the batch
                own = share - share.min() if counts_rows else share
                keys[sample] = xxhash.xxh3_64_intdigest(raw_bytes(own).data, keys[sample])
    return np.array(keys, np.uint64)
