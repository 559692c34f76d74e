"""What the back ends promise beyond their results."""

import os
import subprocess
import sys
from pathlib import Path

import torch

from effpath import kernels
from effpath.capture.running import ModelInputs, evaluating, traced
from effpath.walk.explained_score import explained_score
from effpath.walk.request import Request
from effpath.walk.start import Start
from effpath.walk.walk import Walk
from experiments import host_waits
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
print(len(compiled.buffer), torch.get_num_threads(), sum(path.size() for path in paths))
"""


def test_a_second_process_compiles_nothing():
    def printed(pool):
        settings = os.environ | {"NUMBA_NUM_THREADS": "3", "NUMBA_THREADING_LAYER": pool}
        root = Path(__file__).parents[2]
        return subprocess.check_output([sys.executable, "-c", JOB], cwd=root, env=settings, text=True).split()

    first, second = printed("workqueue"), printed("default")  # the first is the thread pool that macOS gets
    assert second[:2] == ["0", "2"]
    assert first[2] == second[2]


def test_the_portable_walk_uses_no_numpy(monkeypatch):
    model, x, _ = golden("residual")
    with evaluating(model), kernels.using(kernels.portable):
        request = Request.of(theta=0.9)
        plan = request.plan(*traced(model, ModelInputs.of(x)))
        every = torch.ones(plan.samples, dtype=torch.bool)
        start = Start.of(plan.logits(), explained_score(plan.logits().values, request), request, every)
        for name in ("numpy", "cpu"):
            monkeypatch.setattr(torch.Tensor, name, None)
        visits = list(Walk(plan, start).back_to(0))
    assert sum(len(visit.critical.index) for visit in visits) > 50_000


def test_the_host_waits_at_most_three_times_a_layer_and_fetches_paths_once():
    model, x, _ = golden("residual")
    found = host_waits.count(model, x[:4])
    assert found.waits["convolution"] >= found.steps["convolution"] > 5
    assert all(found.waits[kind] <= 3 * steps for kind, steps in found.steps.items())
    assert found.waits[host_waits.OUTSIDE] < 20 < found.steps.total()
