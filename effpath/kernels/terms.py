"""What a rule hands to a kernel, and what it gets back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


class Axis(NamedTuple):
    """One axis of a layer's output, and how far a step along it moves in each array of ``Terms``."""

    size: int
    value: int = 0
    window: int = 0
    row: int = 0


@dataclass(frozen=True)
class Terms:
    """Every term of every neuron of a sum, without listing them.

    ``axes`` turns a neuron's flat index into a start in ``values``, a row of ``windows`` and a row of
    ``weights``. With T offsets in a window, term ``c * T + t`` of that neuron is::

        weights[row, c * T + t] * values[start + c * channel_stride + windows[window, t]]

    An offset of -1 is padding, and no term. Linear layers, convolutions, pools, means, interpolation and
    attention all take this form.
    """

    values: Tensor
    weights: Tensor
    windows: Tensor
    axes: Sequence[Axis]
    channel_stride: int = 1
    ordered: bool = True
    """Whether the offsets in each window rise, so that the earlier of two tied terms has the lower source."""


class Cut(NamedTuple):
    """Take terms up to ``theta`` of the total or, where ``theta`` is 1, every term above ``floor``."""

    theta: float = 1.0
    floor: float = 0.0


class Picked(NamedTuple):
    """The selected terms, ordered by target and then by their place in the sum."""

    target: Tensor
    source: Tensor
    weight: Tensor
    """Flat index into ``Terms.weights``."""
    contribution: Tensor


@dataclass(frozen=True)
class Ask:
    """Neurons that one consumer found critical. No ``direction`` means that each takes its own sign."""

    index: Tensor
    direction: Tensor | None
    distinct: bool = False
    """Whether ``index`` is known to rise strictly."""
