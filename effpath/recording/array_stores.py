"""Where a recording's arrays are kept: in memory or in HDF5, under the same names."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from effpath.core.fingerprints import tensor_digest
from effpath.store.journal import Journalled
from effpath.store.reading import Reader
from effpath.trace.codec import dtype_name

Item = Tensor | np.ndarray
_BITS = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32}
_parsed = lru_cache(64)(json.loads)


class ArrayStore(ABC):
    """Named arrays. An array that has several names, or recurs in the next batch, is kept once."""

    def __init__(self) -> None:
        self._recent: dict[str, dict[str, str]] = {}

    def put(
        self, group: str, items: Mapping[str, Item], compare: Collection[str] = (), series: str | None = None
    ) -> None:
        """Keep ``items``. Those named in ``compare`` are matched by content, and the others by identity.

        The former are also matched against the last group of the same ``series``.
        """
        first: dict[Any, str] = {}
        known = {} if series is None else self._recent.get(series, {})
        new, links = {}, {}
        for name, item in items.items():
            key = id(item) if name not in compare or id(item) in first else _digest(item)
            if target := first.get(key) or known.get(key):  # type: ignore[arg-type]
                links[name] = target
            else:
                new[name] = item
            first[key] = first[id(item)] = target or f"{group}/{name}"
        self._put(group, new, links)
        if series is not None:
            self._recent[series] = {key: path for key, path in first.items() if isinstance(key, str)}

    def shared_json(self, name: str) -> Any:
        """A JSON text that many batches share. Do not change the result."""
        with self.checking():
            return _parsed(self.array(name).item())

    def json(self, name: str) -> Any:
        with self.checking():
            return json.loads(self.array(name).item())

    def checking(self) -> AbstractContextManager[None]:
        return nullcontext()

    def close(self) -> None:  # noqa: B027
        """Let go of any file."""

    @abstractmethod
    def _put(self, group: str, items: Mapping[str, Item], links: Mapping[str, str]) -> None: ...

    @abstractmethod
    def has(self, name: str) -> bool: ...

    @abstractmethod
    def array(self, name: str) -> np.ndarray: ...

    @abstractmethod
    def tensor(self, name: str, dtype: torch.dtype, index: tuple[slice, ...] = ()) -> Tensor:
        """A copy of a tensor, or of a part of it."""


def _digest(item: Item) -> str:
    return tensor_digest(item) if isinstance(item, Tensor) else xxhash.xxh3_128_hexdigest(item.tobytes())


class MemoryStore(ArrayStore):
    """Keeps copies, on the device that they came from."""

    def __init__(self) -> None:
        super().__init__()
        self._items: dict[str, Any] = {}

    def _put(self, group: str, items: Mapping[str, Item], links: Mapping[str, str]) -> None:
        with torch.inference_mode(False):
            for name, item in items.items():
                self._items[f"{group}/{name}"] = item.clone() if isinstance(item, Tensor) else item
        self._items |= {f"{group}/{name}": self._items[target] for name, target in links.items()}
        self._items[group] = None

    def has(self, name: str) -> bool:
        return name in self._items

    def array(self, name: str) -> np.ndarray:
        return self._items[name]

    def tensor(self, name: str, dtype: torch.dtype, index: tuple[slice, ...] = ()) -> Tensor:
        return (self._items[name][index] if index else self._items[name]).clone()


class FileStore(ArrayStore):
    """Reads a recording's file and, given a journalled one, writes it."""

    def __init__(self, source: Reader | Journalled) -> None:
        super().__init__()
        self.source = source
        self.has_batches = False
        """Whether a batch has been written, which would be worth recovering."""

    @property
    def _reader(self) -> Reader:
        return self.source.reader if isinstance(self.source, Journalled) else self.source

    def _put(self, group: str, items: Mapping[str, Item], links: Mapping[str, str]) -> None:
        assert isinstance(self.source, Journalled)
        self.source.put(group, {name: _as_array(item) for name, item in items.items()}, links)
        self.has_batches |= group.startswith("batches/")

    def has(self, name: str) -> bool:
        with self.checking():
            return self._reader.has(name)

    def array(self, name: str) -> np.ndarray:
        return self._reader.array(name)

    def tensor(self, name: str, dtype: torch.dtype, index: tuple[slice, ...] = ()) -> Tensor:
        with self.checking():
            return torch.from_numpy(self._reader.array(name, index)).view(dtype)

    def checking(self) -> AbstractContextManager[None]:
        return self._reader.checking()

    def close(self) -> None:
        if isinstance(self.source, Reader):
            self.source.close()


def _as_array(item: Item) -> np.ndarray:
    """Types that NumPy lacks, such as bfloat16, are stored as their bits."""
    if not isinstance(item, Tensor):
        return item
    tensor = item.to_dense().cpu()
    if not hasattr(np, dtype_name(tensor.dtype)):
        tensor = tensor.view(_BITS[tensor.element_size()])
    return tensor.numpy(force=True)
