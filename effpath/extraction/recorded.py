"""Paths from a recording, with no model at hand."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from effpath.core.errors import NotRecordedError
from effpath.paths.batch import PathBatch
from effpath.recording.run import Batch, Run
from effpath.walk.batch_walks import BatchWalks
from effpath.walk.plan import DataReleasedError
from effpath.walk.request import Request


def from_recording(
    run: Run, request: Request, for_batch: Callable[[Batch], Request] | None = None
) -> Iterator[list[PathBatch]]:
    """For each recorded batch, the paths of each rank, with the batch's annotations.

    ``for_batch`` gives each batch a request of its own, in place of its rows of ``request``.
    """
    first = 0
    for batch, tracer, output in run.traced_batches():
        mine = (
            request.part(first, batch.samples, batch.annotations.get("labels"))
            if for_batch is None
            else for_batch(batch)
        )
        try:
            plan = mine.plan(tracer, output)
        except DataReleasedError:
            raise NotRecordedError(
                "This recording kept only what its last layers need. Pass the select= that it was made with."
            ) from None
        if plan.samples != batch.samples:
            raise NotRecordedError(
                f"Batch {batch.number} was recorded as {batch.samples} samples, and these scores have "
                f"{plan.samples} rows. Pass the same scores= to effpath.record."
            )
        answers = BatchWalks(plan, mine)
        pieces = answers.finish(run.model_id(batch), batch.sample_keys)
        del plan, output, answers
        tracer.trace.release()
        known = {
            **batch.annotations,
            "class_names": request.class_names or batch.annotations.get("class_names"),
        }
        for found in pieces:
            yield [each.numbered_from(first).annotated_by_sample(known, first) for each in found]
        first += batch.samples
    if not first:
        raise NotRecordedError("The recording has no batches: the model was not called inside the block.")
