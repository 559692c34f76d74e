"""Costly results of experiments, kept on disk."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import torch
import xxhash
from torch import Tensor

Result = TypeVar("Result", Tensor, dict[str, Tensor])


def cached(compute: Callable[[], Result], settings: str, *tensors: Tensor) -> Result:
    """The seeded result of `compute`, kept under a hash of all that it depends on.

    The folder is $EFFPATH_EXPERIMENTS_CACHE, or else experiments/cache.
    """
    digest = xxhash.xxh64(settings.encode())
    for tensor in tensors:
        digest.update(tensor.numpy().tobytes())
    folder = Path(os.environ.get("EFFPATH_EXPERIMENTS_CACHE", Path(__file__).parent / "cache"))
    file = folder / f"{digest.hexdigest()}.pt"
    if not file.exists():
        folder.mkdir(parents=True, exist_ok=True)
        partial = file.with_suffix(f".{os.getpid()}.partial")
        with torch.random.fork_rng():
            torch.manual_seed(0)
            torch.save(compute(), partial)
        partial.replace(file)
    return torch.load(file)
