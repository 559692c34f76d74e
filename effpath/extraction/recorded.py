"""Paths from a recording, with no model at hand."""

from __future__ import annotations

from collections.abc import Iterator

from effpath.core.errors import NotRecordedError
from effpath.paths.batch import PathBatch
from effpath.recording.run import Run
from effpath.walk.plan import DataReleasedError
from effpath.walk.request import Request


def from_recording(run: Run, request: Request) -> Iterator[list[PathBatch]]:
    """For each recorded batch, the paths of each rank, with the batch's annotations."""
    first = 0
    for batch, tracer, output in run.traced_batches():
        try:
            plan = request.plan(tracer, output)
        except DataReleasedError:
            raise NotRecordedError(
                "This recording kept only what its last layers need. Pass the select= that it was made with."
            ) from None
        if plan.samples != batch.samples:
            raise NotRecordedError(
                f"Batch {batch.number} was recorded as {batch.samples} samples, and these scores have "
                f"{plan.samples} rows. Pass the same scores= to effpath.record."
            )
        found = request.walk(plan, run.model, str(batch.fingerprint), batch.sample_keys, first)
        first += plan.samples
        del plan, output
        tracer.trace.release()
        yield [each.annotated(batch.annotations) for each in found]
    if not first:
        raise NotRecordedError("The recording has no batches: the model was not called inside the block.")
