import signal

import pytest
import torch

from effpath import kernels


def pytest_configure():
    """A shell starts background jobs with Ctrl-C ignored, and some tests send it."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["compiled", "portable", *(["cuda"] if torch.cuda.is_available() else [])])
def device(request, monkeypatch):
    """Each back end in turn: the compiled one, the GPU's code on the CPU, and the GPU where there is one."""
    if request.param == "cuda":
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
        yield "cuda"
    else:
        with kernels.using(getattr(kernels, request.param)):
            yield "cpu"
