"""Changes to the tensors that single calls read, gathered into a copy of the model."""

from __future__ import annotations

import copy
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from effpath.core.errors import UnsupportedError


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _whole(tensor: Tensor) -> Tensor:
    """All the memory that a parameter shares with its transposes, its slices, and whatever is tied to it."""
    return tensor.detach().as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0)


def _part(whole: Tensor, like: Tensor) -> Tensor:
    return whole.as_strided(like.shape, like.stride(), like.storage_offset())


class WeightEdits:
    """Each call edits a draft of its own. The drafts must then agree wherever calls share a weight."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._names = {_storage(each): name for name, each in _plain_state(model)}
        self._drafts: dict[int, dict[str, Tensor]] = {}
        self._originals: dict[int, Tensor] = {}

    def draft(self, layer: str, tensor: Tensor | None) -> Tensor:
        """What ``layer`` is to read in place of ``tensor``. Change it in place."""
        if tensor is None or _storage(tensor) not in self._names:
            raise UnsupportedError(
                f"Layer {layer!r} cannot be changed through a state dict, since its weights are computed as it "
                "runs: by a parametrisation, a mask or a cast. Remove that first, or use effpath.patch."
            )
        whole = self._originals.setdefault(_storage(tensor), _whole(tensor))
        drafts = self._drafts.setdefault(_storage(tensor), {})
        if layer not in drafts:
            drafts[layer] = whole.clone()
        return _part(drafts[layer], tensor)

    def copy(self, reads: Iterable[tuple[str, Tensor]]) -> nn.Module:
        """The edited model. ``reads`` has every layer with each constant that it read."""
        final = {key: whole.clone() for key, whole in self._originals.items()}
        for key, drafts in self._drafts.items():
            for draft in drafts.values():
                final[key] = torch.where(draft != self._originals[key], draft, final[key])
        for layer, tensor in reads:
            if (key := _storage(tensor)) in final:
                wanted = self._drafts[key].get(layer, self._originals[key])
                if not _part(final[key], tensor).allclose(_part(wanted, tensor), 0, 0, equal_nan=True):
                    other = next(each for each in self._drafts[key] if each != layer)
                    raise UnsupportedError(
                        f"Layers {other!r} and {layer!r} share {self._names[key]!r}, so a state dict cannot "
                        "change one without the other. Set the same units to zero in both, or use effpath.patch."
                    )
        edited = copy.deepcopy(self._model)
        for (_, old), (_, new) in zip(_plain_state(self._model), _plain_state(edited), strict=True):
            if _storage(old) in final:
                new.copy_(_part(final[_storage(old)], old))
        return edited


def _plain_state(model: nn.Module) -> list[tuple[str, Tensor]]:
    state = model.state_dict().items()
    return [(name, each) for name, each in state if type(each) is Tensor and each.layout == torch.strided]
