"""Short digests that tell whether two models, tensors or samples are the same."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from effpath.core.structure import tensors, to_json

_on_device: WeakIdKeyDictionary = WeakIdKeyDictionary()


def raw_bytes(tensor: Tensor) -> np.ndarray:
    """A tensor's bits in row-major order."""
    tensor = tensor.detach().to_dense().cpu().contiguous()
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy()


def tensor_digest(tensor: Tensor) -> str:
    return f"{tensor.dtype}{tuple(tensor.shape)}{xxhash.xxh3_128_hexdigest(raw_bytes(tensor).data)}"


def model_fingerprint(model: nn.Module) -> str:
    """A digest of what a checkpoint would hold, the same on every device. Passing caches do not count."""
    digest = xxhash.xxh3_128()
    for tensor in _saved_tensors(model):
        if tensor.is_cpu:
            digest.update(tensor_digest(tensor).encode())
            continue
        state = tensor.data_ptr(), tensor._version  # copying weights off a GPU costs more than a forward pass
        if _on_device.get(tensor, (None,))[0] != state:
            _on_device[tensor] = state, tensor_digest(tensor)
        digest.update(_on_device[tensor][1].encode())
    return digest.hexdigest()


def _saved_tensors(model: nn.Module) -> Iterator[Tensor]:
    for module in model.modules():
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None and name not in module._non_persistent_buffers_set:
                yield tensor


def sample_keys(args: Any, kwargs: Mapping[str, Any], samples: int, axis: int) -> np.ndarray:
    """A 64-bit digest of each sample's inputs. Positions that an ``attention_mask`` hides do not count."""
    mask = kwargs.get("attention_mask")
    keys = [0] * samples
    for tensor in tensors((args, dict(sorted(kwargs.items())))):
        if samples > 1 and tensor.shape[axis : axis + 1] != (samples,):
            continue
        if (
            isinstance(mask, Tensor)
            and mask.ndim == 2
            and tensor.shape[:2] == mask.shape
            and len(mask) == samples
        ):
            rows: Any = [raw_bytes(row[seen]) for row, seen in zip(tensor.cpu(), mask.cpu() != 0)]
        else:
            rows = raw_bytes(tensor.movedim(axis, 0) if samples > 1 else tensor).reshape(samples, -1)
        keys = [xxhash.xxh3_64_intdigest(row.data, key) for row, key in zip(rows, keys)]
    return np.array(keys, np.uint64)


def content_digest(content: Any) -> bytes:
    """A digest of nested tensors and plain values."""
    plain = to_json(content, tensor_digest)
    return xxhash.xxh3_128_digest(repr(plain).encode())
