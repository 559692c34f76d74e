"""Ctrl-C, wherever it lands in a recorded pass, stops the block and leaves torch as it was."""

import signal
import sys
from contextlib import contextmanager, nullcontext
from pathlib import Path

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


def detect(model, x):
    classes = effpath.profile(model, [(x, model(x).argmax(1))], against="rest", progress=False)
    return lambda: effpath.Detector(model, classes).features(x)


def intervene(model, x):
    with effpath.intervene(model, "0", output=torch.neg):
        model(x)


def record(model, x):
    with effpath.record(model, gradients=True):
        model(x).sum().backward()


JOBS = {
    "extract": lambda model, x: lambda: effpath.extract(model, x, against="rest"),
    "patch": lambda model, x: lambda: effpath.patch(model, x, {"0": [1]}),
    "circuits": lambda model, x: lambda: effpath.circuits(model, x, edges=False),
    "intervene": lambda model, x: lambda: intervene(model, x),
    "record": lambda model, x: lambda: record(model, x),
    "detect": detect,
}
SWITCHING = ("contextlib", "interrupts", "running", "threads", "hooks", "grad_mode", "detector")


@contextmanager
def ctrl_c_at_switch(number, events):
    """Send the signal at a call, or the return of a built-in, in the code that changes and restores a model."""

    def count(frame, event, _):
        if event in ("call", "c_return") and Path(frame.f_code.co_filename).stem in SWITCHING:
            events.setdefault(tuple((f.f_code, f.f_lasti) for f in (frame, frame.f_back) if f))
            if len(events) == number:
                sys.setprofile(None)
                signal.raise_signal(signal.SIGINT)

    sys.setprofile(count)
    try:
        yield
    finally:
        sys.setprofile(None)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("job", JOBS)
def test_ctrl_c_while_a_model_is_changed_or_restored_leaves_it_as_it_was(job):
    """The error is kept, as a notebook keeps it, so no finaliser comes to the rescue."""
    model, x = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 2)), torch.randn(6, 4)
    run, errors = JOBS[job](model, x), []
    run()
    with ctrl_c_at_switch(0, events := {}):
        run()
    for number in (numbers := range(1, len(events), 3)):
        try:
            with ctrl_c_at_switch(number, seen := {}):
                run()
        except KeyboardInterrupt as error:
            errors.append(error)
        where = list(seen)[-1]
        assert not has_hooks(model) and all(each.training for each in model.modules()), where
        assert torch.is_grad_enabled() and not torch._C._len_torch_dispatch_stack(), where
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler, where
    assert len(errors) > 0.9 * len(numbers) > 10


def test_the_models_own_code_is_interrupted_at_once():
    went_on = []
    model = Lambda(lambda m, x: signal.raise_signal(signal.SIGINT) or went_on.append(True))
    with pytest.raises(KeyboardInterrupt), effpath.record(model):
        model(torch.ones(1))
    assert not went_on
