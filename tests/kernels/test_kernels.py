"""What the back ends promise beyond their results."""

import os
import subprocess
import sys
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from effpath import kernels
from effpath.capture.running import ModelInputs, evaluating, traced
from effpath.walk.aim import aim
from effpath.walk.request import Request
from effpath.walk.start import Start
from effpath.walk.walk import Walk
from tests.helpers import golden

JOB = """
import torch, effpath
from numba.core import event
from tests.helpers import golden

torch.set_num_threads(2)
model, x, _ = golden("residual")
with event.install_recorder("numba:compile") as compiled:
    paths = effpath.extract(model, x, theta=0.9)
    effpath.ClassPaths.from_paths(paths).similarity(paths, unit="weight")
print(len(compiled.buffer), torch.get_num_threads())
"""


def test_a_second_process_compiles_nothing():
    options = {"cwd": Path(__file__).parents[1], "env": os.environ | {"NUMBA_NUM_THREADS": "3"}, "text": True}
    printed = [subprocess.check_output([sys.executable, "-c", JOB], **options) for _ in range(2)]
    assert printed[1].split() == ["0", "2"]


class Waits(TorchDispatchMode):
    """Counts the ops whose result a GPU's host would have to wait for."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += any(name in func.__name__ for name in ("_local_scalar", "nonzero", "unique"))
        return func(*args, **(kwargs or {}))


def test_the_portable_walk_waits_a_few_times_a_layer_and_uses_no_numpy(monkeypatch):
    model, x, _ = golden("residual")
    with evaluating(model), kernels.using(kernels.portable):
        request = Request.of(theta=0.9)
        plan = request.plan(*traced(model, ModelInputs.of(x)))
        every = torch.ones(plan.samples, dtype=torch.bool)
        start = Start.of(plan.logits(), aim(plan.logits().values, request), request, every)
        for name in ("numpy", "cpu", "tolist"):
            monkeypatch.setattr(torch.Tensor, name, None)
        with Waits() as waits:
            visits = list(Walk(plan, start).back_to(0))
    assert sum(len(visit.critical.index) for visit in visits) > 50_000
    assert 0 < waits.count <= 4 * len(visits)
