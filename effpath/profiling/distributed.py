"""Sharing a profile's batches among the processes of ``torchrun``."""

import atexit
import os
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import Any

import torch.distributed as dist
import xxhash
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from effpath.core.errors import MismatchError
from effpath.core.fingerprints import content_digest

_PATIENCE = timedelta(days=1)  # the others wait while the first process merges


def _leave() -> None:
    """A group that is still open when Python ends can abort the process."""
    if dist.is_initialized():
        dist.destroy_process_group()


class Processes:
    """The processes that profile together. Outside ``torchrun``, it is this one alone."""

    def __init__(self, shard: bool) -> None:
        self.rank, self.size = 0, 1
        if not shard or not dist.is_available():
            return
        if (
            not dist.is_initialized()
            and dist.is_torchelastic_launched()
            and int(os.environ["WORLD_SIZE"]) > 1
        ):
            dist.init_process_group("gloo")
            atexit.register(_leave)
        if dist.is_initialized():
            self.rank, self.size = dist.get_rank(), dist.get_world_size()
            self._group: Any = dist.new_group(backend="gloo", timeout=_PATIENCE)

    def wait(self) -> None:
        self.gather(None)

    def gather(self, item: Any) -> list[Any]:
        """Every process's ``item``, in order of rank."""
        items = [item] * self.size
        if self.size > 1:
            dist.all_gather_object(items, item, group=self._group)
        return items

    def share(self, loader: Iterable[Any]) -> Iterable[Any]:
        """This process's batches. They are the very batches of a single process, so rounding is the same too."""
        if self.size == 1:
            return loader
        if (
            not isinstance(loader, DataLoader)
            or isinstance(loader.dataset, IterableDataset)
            or loader.batch_sampler is None
        ):
            return self._every_nth(loader)
        batches = loader.batch_sampler
        if isinstance(loader.sampler, DistributedSampler):  # it repeats samples to make the shares even
            batches = BatchSampler(range(len(loader.dataset)), loader.batch_size or 1, False)  # type: ignore[arg-type]
        order = self.gather(list(batches) if self.rank == 0 else None)[
            0
        ]  # a shuffle differs between processes
        options = (
            "num_workers",
            "collate_fn",
            "pin_memory",
            "timeout",
            "worker_init_fn",
            "multiprocessing_context",
        )
        mine = order[self.rank :: self.size]
        return DataLoader(
            loader.dataset, batch_sampler=mine, **{name: getattr(loader, name) for name in options}
        )

    def _every_nth(self, loader: Iterable[Any]) -> Iterator[Any]:
        digest = xxhash.xxh3_128()
        for number, item in enumerate(loader):
            digest.update(content_digest(item))
            if number % self.size == self.rank:
                yield item
        if len(set(self.gather(digest.hexdigest()))) > 1:
            raise MismatchError(
                "The processes' loaders yielded different batches. Give each the whole data in one order, "
                "or pass shard=False and merge the results."
            )
