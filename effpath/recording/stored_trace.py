"""A stored forward pass as a trace again, so that it can be walked with no model at hand."""

from __future__ import annotations

import math
from functools import cache
from typing import Any

from torch import Tensor

from effpath.capture.tracer import Tracer
from effpath.core import structure
from effpath.recording.array_stores import ArrayStore
from effpath.recording.manifest import tensor_name
from effpath.store.reading import check_fits, require
from effpath.trace import codec
from effpath.walk.rules import RULES


def read_trace(store: ArrayStore, group: str, trace: dict[str, Any]) -> tuple[Tracer, Any]:
    """The tracer and the model's output, as if the pass whose datasets lie in ``group`` had just run."""

    def read(number: int) -> Tensor:
        name = f"{group}/{tensor_name('', 'trace', number)}"
        return store.tensor(name, codec.dtype_named(trace["dtypes"][number]))

    for step in trace["steps"]:
        require(step["kind"] in (*RULES, "reshape"), f"a step has the unknown kind {step['kind']!r}")
        check_fits(4 * math.prod(step["shape"]), f"Layer {step['name']!r}")
    tracer = Tracer(codec.from_json(trace, cache(read)))
    output = structure.from_json(trace["output"], read)
    for each, step in zip(structure.tensors(output), trace["output_steps"], strict=True):
        if step is not None:
            tracer.bind(each, tracer.trace.steps[step].output, written=True)
    return tracer, output
