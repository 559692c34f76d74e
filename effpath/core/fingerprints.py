"""Short digests that tell whether two models, tensors or samples are the same."""

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from effpath.core.inputs import all_tensors, input_tensors
from effpath.core.structure import tensors, to_json
from effpath.core.threads import in_threads

_on_device: WeakIdKeyDictionary = WeakIdKeyDictionary()
_SETTINGS = (
    *("kernel_size", "stride", "padding", "padding_mode", "dilation", "groups", "output_size", "eps"),
    *("negative_slope", "alpha", "beta", "min_val", "max_val", "num_heads", "num_groups", "norm_first"),
)


def _plain(tensor: Tensor) -> Tensor:
    return tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()


def raw_bytes(tensor: Tensor) -> np.ndarray:
    """A tensor's bits in row-major order."""
    if tensor.dtype == torch.float32 and tensor.is_cpu and tensor.layout == torch.strided:  # by fewer ops
        return tensor.numpy(force=True).ravel().view(np.uint8)
    tensor = _plain(tensor).cpu().contiguous()
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy()


def tensor_digest(tensor: Tensor) -> str:
    return f"{tensor.dtype}{tuple(tensor.shape)}{xxhash.xxh3_128_hexdigest(raw_bytes(tensor).data)}"


class ModelId(NamedTuple):
    """What a result remembers of its model."""

    name: str
    fingerprint: str
    architecture: str | None

    @staticmethod
    def of(model: nn.Module, fingerprint: str | None = None) -> "ModelId":
        return ModelId(
            type(model).__name__, fingerprint or model_fingerprint(model), architecture_digest(model)
        )


def architecture_digest(model: nn.Module) -> str:
    """A digest of what the weights do not show: activations, pooling, strides, and the number of heads.

    What does not change a model's answers in eval mode is left out, and so are the names of most classes,
    which libraries change.
    """
    traits = []
    for module in model.modules():
        kind = type(module).__name__.lower().removesuffix("activation")
        if "drop" in kind or isinstance(module, nn.Identity):
            continue
        settings = [(name, value) for name in _SETTINGS if _is_plain(value := vars(module).get(name))]
        stateless = not (module._modules or module._parameters or module._buffers)
        if settings or stateless:
            traits.append((kind * stateless, settings))
    return xxhash.xxh3_64_hexdigest(repr(traits).encode())


def _is_plain(value: Any) -> bool:
    return isinstance(value, int | float | str) or (isinstance(value, tuple) and all(map(_is_plain, value)))


def model_fingerprint(model: nn.Module) -> str:
    """A digest of what a checkpoint would hold, the same on every device. Passing caches do not count."""
    saved, digest = list(_saved_tensors(model)), xxhash.xxh3_128()
    states = iter(device_states([each for each in saved if not each.is_cpu]))
    on_host = list({id(each): each for each in saved if each.is_cpu}.values())  # tied weights are read once
    large = sum(each.numel() for each in on_host) > 4_000_000
    shares = [on_host[i::16] for i in range(16)]
    digests = dict(
        chain(*in_threads(lambda share: [(id(t), tensor_digest(t)) for t in share], shares, large))
    )
    for tensor in saved:
        if tensor.is_cpu:
            digest.update(digests[id(tensor)].encode())
            continue
        state = next(states)  # copying weights off a GPU costs more than a forward pass
        if _on_device.get(tensor, (None,))[0] != state:
            _on_device[tensor] = state, tensor_digest(tensor)
        digest.update(_on_device[tensor][1].encode())
    return digest.hexdigest()


def device_states(weights: list[Tensor]) -> list[tuple[int, ...]]:
    """What changes when a tensor does, found where the tensor is and fetched in one go.

    Fused optimisers and writes to ``.data`` do not raise ``_version``, so the bits are summed as well.
    """
    sums = []
    for tensor in weights:
        flat = _plain(tensor).reshape(-1).contiguous()
        words = flat.view({1: torch.int8, 2: torch.int16}.get(flat.element_size(), torch.int32))
        sums.append(words.sum(dtype=torch.int64).to(weights[0].device))
    totals = torch.stack(sums).tolist() if sums else []
    return [(0 if each.is_inference() else each._version, total) for each, total in zip(weights, totals)]


def _saved_tensors(model: nn.Module) -> Iterator[Tensor]:
    for module in model.modules():
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None and name not in module._non_persistent_buffers_set:
                yield tensor
        for packed in vars(module).values() if type(module).__module__.startswith("torch.ao.") else ():
            yield from _unpacked(packed)


def _unpacked(item: Any) -> Iterator[Tensor]:
    """The weights of a quantised layer, which are no parameters."""
    if isinstance(item, torch.ScriptObject):
        item = item.__getstate__()[0]  # type: ignore[index]
    if isinstance(item, Tensor):
        yield item
    for part in item if isinstance(item, tuple | list) else ():
        yield from _unpacked(part)


def sample_keys(args: Any, kwargs: Mapping[str, Any], samples: int, axis: int) -> np.ndarray:
    """A 64-bit digest of each index of ``axis``. Positions that an ``attention_mask`` hides do not count."""
    mask = kwargs.get("attention_mask")
    keys = [0] * samples
    for tensor in input_tensors((args, dict(sorted(kwargs.items())))):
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
    visible = {id(each) for each in tensors(content)}
    if in_objects := [tensor_digest(each) for each in all_tensors(content) if id(each) not in visible]:
        plain = [plain, in_objects]
    return xxhash.xxh3_128_digest(repr(plain).encode())
