"""How often does the GPU back end make the host wait for the device?

    python -m experiments.host_waits

It runs that back end on the CPU, and counts the calls that wait on a GPU: those whose result the host reads, or
whose size depends on the data. The models have random weights, since the count depends only on their steps.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

import effpath
from effpath import kernels
from effpath.kernels import portable
from effpath.walk.walk import Walk

OUTSIDE = "outside the walk"
_WAITING = frozenset(
    {"nonzero", "unique", "item", "tolist", "cpu", "equal", "bincount", "masked_select", "new_tensor"}
    | {"__bool__", "__int__", "__float__", "__index__"}
)


class Waits(TorchFunctionMode):
    """Counts the waits of a job, and the steps that its walks visit, by kind of step."""

    def __init__(self, job: Callable[[], Any]) -> None:
        super().__init__()
        self.waits: Counter[str] = Counter()
        self.steps: Counter[str] = Counter()
        self._kind = OUTSIDE
        arrivals = Walk.arrivals

        def counted(walk: Walk, index: int = 0) -> Any:
            before = self.waits[OUTSIDE]
            for step, critical in arrivals(walk, index):  # merging a step's asks comes before it is known
                self.waits[step.kind] += self.waits[OUTSIDE] - before
                self.waits[OUTSIDE], self._kind = before, step.kind
                self.steps[step.kind] += 1
                yield step, critical
                self._kind = OUTSIDE

        chunks = mock.patch.object(portable, "_CHUNK_TERMS", {})  # as large as on a GPU
        with mock.patch.object(Walk, "arrivals", counted), chunks, kernels.using(portable), self:
            job()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        masked = name in ("__getitem__", "__setitem__") and getattr(args[1], "dtype", None) == torch.bool
        self.waits[self._kind] += name in _WAITING or masked
        return func(*args, **(kwargs or {}))


def count(model: nn.Module, x: Tensor) -> Waits:
    with kernels.using(portable):
        effpath.extract(model, x)  # fills the caches of convolutions' windows
    with mock.patch("effpath.core.fingerprints.model_fingerprint", return_value=""):  # on a GPU, one wait
        return Waits(lambda: effpath.extract(model, x))


def main() -> None:
    from torchvision import models

    torch.manual_seed(0)
    transformer = models.VisionTransformer(64, 16, 12, 4, 64, 128)
    nn.init.normal_(transformer.heads.head.weight)
    for name, model in {"ResNet-50": models.resnet50(), "ViT, 12 blocks": transformer}.items():
        found = count(model.eval(), torch.randn(2, 3, 64, 64))
        print(f"{name}: {found.waits.total()} waits, of which {found.waits[OUTSIDE]} {OUTSIDE}")
        for kind, steps in found.steps.most_common():
            print(f"  {kind}: {steps} steps, {found.waits[kind] / steps:.1f} waits each")


if __name__ == "__main__":
    main()
