"""Ctrl-C, wherever it lands in a recorded pass, stops the block and leaves torch as it was."""

import signal
import sys
from contextlib import contextmanager, nullcontext

import pytest
import torch
from torch import nn

import effpath
from tests.helpers import Lambda, has_hooks


@pytest.fixture(autouse=True)
def usual_handler():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@contextmanager
def ctrl_c_at_call(number, counted):
    """Send the signal as a Python function begins. Each function's first call is noted in ``counted``."""

    def count(frame, event, _):
        if event == "call" and frame.f_code not in counted:
            counted[frame.f_code] = None
            if len(counted) == number:
                signal.raise_signal(signal.SIGINT)

    sys.setprofile(count)
    try:
        yield
    finally:
        sys.setprofile(None)


def test_ctrl_c_is_never_lost_and_leaves_nothing_behind(tmp_path):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.ReLU()), torch.randn(2, 4)
    expected = effpath.extract(model, x, against="rest")

    def record(number):
        with effpath.record(model, tmp_path / f"{number}.h5", layers="1", gradients=True) as run:
            with ctrl_c_at_call(number, counted := {}) if number else nullcontext():
                model(x)
            assert len(run.batches) == 1
        return len(counted) if number else 0

    record(0)  # fills caches, so that the later passes call the same functions
    functions = record(-1)
    assert functions > 100
    for number in range(1, functions, 3):
        with pytest.raises(KeyboardInterrupt):
            record(number)
        assert not has_hooks(model) and torch.is_grad_enabled(), number
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert effpath.extract(model, x, against="rest") == expected


def test_the_models_own_code_is_interrupted_at_once():
    went_on = []
    model = Lambda(lambda m, x: signal.raise_signal(signal.SIGINT) or went_on.append(True))
    with pytest.raises(KeyboardInterrupt), effpath.record(model):
        model(torch.ones(1))
    assert not went_on
