"""Sharing work that releases the GIL among as many threads as torch uses."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

Item = TypeVar("Item")
Result = TypeVar("Result")


def in_threads(function: Callable[[Item], Result], items: Sequence[Item], worthwhile: bool) -> list[Result]:
    """``function`` of each item, in order. Unless it is ``worthwhile`` to start threads, this one does it all."""
    threads = min(torch.get_num_threads(), len(items)) if worthwhile else 1
    if threads <= 1:
        return list(map(function, items))
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(function, items))
