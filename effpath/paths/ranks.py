"""One file can hold the paths of several ranks. Paths to a named class count as the first."""

from effpath.paths.sample import SamplePaths


def ranks_of(paths: SamplePaths) -> list[int]:
    return sorted({batch.origin.rank or 1 for batch in paths.batches})


def of_rank(paths: SamplePaths, rank: int | None = None) -> SamplePaths:
    """By default, the first rank that there is."""
    rank = rank or min(ranks_of(paths), default=1)
    return SamplePaths(batch for batch in paths.batches if (batch.origin.rank or 1) == rank)


def sample_count(paths: SamplePaths) -> int:
    """Of paths of one rank. A sample has several where it has several outputs or tokens to explain."""
    several = any(batch.origin.task != "classification" for batch in paths.batches)
    return len(set(paths.ids)) if several else len(paths)
