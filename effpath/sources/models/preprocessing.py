"""Turns one picture, text or array into the model's input, and a list of those into a batch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import nn

from effpath.core.messages import InputError, cause
from effpath.core.structure import map_once
from effpath.sources.models.text import Chat, Tokenizer, padded

Preprocessed = torch.Tensor | dict[str, torch.Tensor]
#: A sample as a reader gives it. Text is a tuple, since some models take a pair of sentences.
#: Tensors are the model's input already.
Raw = Image.Image | np.ndarray | tuple[str, ...] | Chat | Preprocessed

THUMBNAIL_SIDE = 256


@dataclass(frozen=True)
class Preprocessing:
    """With nothing set: pixels become floats in [0, 1], and numbers go to the model as they are."""

    size: tuple[int, int] | None = None
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    blue_first: bool = False
    #: A library's own pipeline for pictures. The fields above then only describe it.
    transform: Callable[[Image.Image], torch.Tensor] | None = None
    tokenizer: Tokenizer | None = None
    #: The user's ``preprocess=``, which replaces all of the above.
    function: Callable[..., Any] | None = None
    description: str | None = None
    #: What the model's first layer says of its input: the channels of a picture, or that it is token ids.
    channels: int | None = None
    dtype: torch.dtype = torch.float32
    reads_sequences: bool = False
    #: For token ids that come without a tokenizer.
    pad_id: int = 0

    def fitted_to(self, module: nn.Module) -> "Preprocessing":
        kinds = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Linear, nn.Embedding)
        first = next((layer for layer in module.modules() if isinstance(layer, kinds)), None)
        if first is None:
            return self
        return replace(
            self,
            channels=first.in_channels or None if isinstance(first, nn.Conv2d) else None,
            dtype=first.weight.dtype,
            pad_id=getattr(getattr(module, "config", None), "pad_token_id", None) or 0,
            reads_sequences=isinstance(first, nn.Conv1d | nn.Conv3d | nn.Embedding),
        )

    def __str__(self) -> str:
        steps = [f"resize and crop to {self.size[0]}×{self.size[1]}"] if self.size else []
        if (self.mean, self.std) != ((0.0,), (1.0,)):
            steps.append(f"mean {list(self.mean)}, std {list(self.std)}")
        return self.description or ", ".join(steps) or "none (8-bit pixels are scaled to [0, 1])"

    def __call__(self, raw: Raw) -> Preprocessed:
        if isinstance(raw, torch.Tensor | dict):
            return (
                map_once(self._tensor, raw) if self.dtype.itemsize == 2 else raw
            )  # a model in half precision
        mode = {1: "L", 3: "RGB"}.get(self.channels or 0)
        if isinstance(raw, Image.Image) and mode not in (None, raw.mode):
            raw = raw.convert(mode)
        if self.function is not None:
            return self._apply(self.function, raw)
        if isinstance(raw, tuple | list):
            return self._text(raw)
        if self.tokenizer is not None:
            raise InputError(
                "The model reads text. Give texts, or a CSV or JSON Lines file with a text column."
            )
        return self._picture(raw) if isinstance(raw, Image.Image) else self._numbers(raw)

    def stack(self, samples: Sequence[Any], tokens: int = 0) -> Preprocessed:
        if self.pads(samples[0]):
            if self.tokenizer is None:
                return padded(samples, {"input_ids": self.pad_id}, length=tokens)
            return self.tokenizer.stack(samples, tokens)
        if isinstance(samples[0], torch.Tensor):
            return torch.stack(list(samples))
        return {key: torch.stack([sample[key] for sample in samples]) for key in samples[0]}

    def pads(self, x: Any) -> bool:
        """Whether such samples may differ in length."""
        return isinstance(x, dict) and {"input_ids", "attention_mask"} <= x.keys()

    def tokens(self, x: Preprocessed) -> list[list[str]] | None:
        x = {"input_ids": x} if isinstance(x, torch.Tensor) else x
        if self.tokenizer is None or "input_ids" not in x or x["input_ids"].is_floating_point():
            return None
        return self.tokenizer.tokens(x)

    def thumbnails(self, x: Preprocessed) -> np.ndarray | None:
        """What the model sees, as uint8 [sample, height, width, 3], so that a map over the input fits it."""
        x = x.get("pixel_values", x) if isinstance(x, dict) else x
        if not isinstance(x, torch.Tensor) or x.ndim != 4 or x.shape[1] not in (1, 3):
            return None
        x = x.detach().cpu().float()
        mean, std = _per_channel(self.mean, x[0], "mean="), _per_channel(self.std, x[0], "std=")
        pixels = torch.addcmul(mean, x, std)
        low = pixels.amin((1, 2, 3), keepdim=True).clamp(max=0)  # an unknown scale is stretched to fit
        high = pixels.amax((1, 2, 3), keepdim=True).clamp(min=1)
        if (longest := max(x.shape[2:])) > THUMBNAIL_SIDE:
            size = [max(1, side * THUMBNAIL_SIDE // longest) for side in x.shape[2:]]
            pixels = nn.functional.interpolate(pixels, size, mode="area")
        pixels = pixels.sub_(low).mul_(255 / (high - low)).round_().byte()
        pixels = pixels.flip(1) if self.blue_first else pixels
        return pixels.expand(-1, 3, -1, -1).permute(0, 2, 3, 1).contiguous().numpy()

    def _picture(self, image: Image.Image) -> torch.Tensor:
        if self.transform is not None:
            return self.transform(image).to(self.dtype)
        if self.size is not None:
            image = ImageOps.fit(image, self.size[::-1], Image.Resampling.BILINEAR)
        pixels = torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)
        return self._normalised((pixels.flip(0) if self.blue_first else pixels) / 255)

    def _numbers(self, array: np.ndarray) -> torch.Tensor:
        x = torch.from_numpy(np.array(array, dtype=array.dtype.newbyteorder("=")))
        if self.reads_sequences and not x.is_floating_point() and x.ndim == 1:
            return x.long()
        if self.channels == 1 and x.ndim == 2:
            x = x[None]
        elif x.ndim == 3 and x.shape[0] != self.channels and x.shape[2] == self.channels:
            x = x.permute(2, 0, 1)
        if self.transform is not None:  # a library's pipeline is for pictures; floats have been through it
            return x.to(self.dtype)
        if self.size is not None and x.shape[-2:] != self.size:
            raise InputError(f"resize= is for pictures, but the data is {array.dtype}. Save pixels as uint8.")
        return self._normalised(x)

    def _normalised(self, x: torch.Tensor) -> torch.Tensor:
        x = x.to(torch.promote_types(self.dtype, torch.float32))
        return ((x - _per_channel(self.mean, x, "mean=")) / _per_channel(self.std, x, "std=")).to(self.dtype)

    def _text(self, texts: tuple[str, ...] | Chat) -> Preprocessed:
        if self.tokenizer is None:
            raise InputError(
                "The data is text, and no tokenizer was found for the model. Save one in its folder, pass one "
                "to load_model, or give preprocess= a function from a text to a tensor of token ids."
            )
        return self.tokenizer(texts)

    def _apply(self, function: Callable[..., Any], raw: Raw) -> Preprocessed:
        try:
            result = function(*raw) if isinstance(raw, tuple) else function(raw)
            if isinstance(result, Mapping):
                return {key: self._tensor(value) for key, value in result.items()}
            return self._tensor(result)
        except Exception as error:
            raise InputError(
                f"{self.description} failed ({cause(error)}). It gets one picture, text or array, "
                "and has to return a tensor or a dict of tensors without a batch axis."
            ) from error

    def _tensor(self, value: Any) -> torch.Tensor:
        x = torch.as_tensor(value)
        return x.to(self.dtype) if x.is_floating_point() else x


def _per_channel(values: tuple[float, ...], x: torch.Tensor, option: str) -> torch.Tensor:
    if len(values) not in (1, len(x)):
        raise InputError(
            f"{option} has {len(values)} values, but a sample has {len(x)} channels or features. "
            "Give one value, or one for each."
        )
    return x.new_tensor(values).reshape(-1, *[1] * (x.ndim - 1))
