"""The outputs of a model's weighted layers, for the baselines and the adaptive attack."""

import math
from collections.abc import Sequence
from contextlib import ExitStack

from torch import Tensor, nn


def weighted(model: nn.Module) -> list[str]:
    """The names of the convolutions and linear layers."""
    return [name for name, module in model.named_modules() if isinstance(module, nn.Conv2d | nn.Linear)]


def outputs(model: nn.Module, images: Tensor, layers: Sequence[str]) -> list[Tensor]:
    """The outputs of `layers`, still attached to the graph. The model must not overwrite them in place."""
    seen: dict[str, Tensor] = {}
    with ExitStack() as hooks:
        for name in layers:
            layer = model.get_submodule(name)
            hooks.enter_context(
                layer.register_forward_hook(lambda _, __, out, name=name: seen.update({name: out}))
            )
        model(images)
    return [seen[name] for name in layers]


def pooled(output: Tensor) -> Tensor:
    """Maps on a 4 × 4 grid, which detects better than one mean per map, or a coarser one where maps are many."""
    if output.ndim != 4:
        return output
    side = min(4, max(1, math.isqrt(512 // output.shape[1])))
    return nn.functional.adaptive_avg_pool2d(output, side).flatten(1)
