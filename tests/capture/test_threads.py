"""A model's hooks act on every thread, so no thread may get another's batches or edits."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import effpath
from tests.helpers import Lambda, has_hooks


def in_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function)


def pausing():
    """A model that runs ``model.meanwhile`` in the middle of each of this thread's passes."""

    def forward(m, x, thread=threading.get_ident()):  # noqa: B008
        if threading.get_ident() == thread:
            m.meanwhile()
        return m.fc(x)

    return Lambda(forward, fc=nn.Linear(3, 2), meanwhile=lambda: None), torch.randn(4, 3)


def test_a_worker_may_make_the_calls():
    model, x = pausing()
    with effpath.record(model) as run:
        out = in_another_thread(lambda: model(x)).result()
    assert run["fc"].output.equal(out)


def test_a_second_threads_call_is_refused_and_the_first_goes_on():
    (model, x), others = pausing(), []
    model.meanwhile = lambda: others.append(in_another_thread(lambda: model(-x)))
    with effpath.record(model) as run:
        model(x)
    assert run["fc"].input.equal(x)
    with pytest.raises(effpath.UnsupportedError, match="The model runs in another thread"):
        others[0].result()


def test_one_threads_intervention_does_not_reach_anothers_paths():
    model, x = pausing()
    with effpath.intervene(model, "fc", output=torch.neg):
        other = in_another_thread(lambda: effpath.extract(model, x))
    with pytest.raises(effpath.UnsupportedError, match="Another thread"):
        other.result()


def test_two_threads_do_not_record_each_others_batches():
    model, x = pausing()

    def record_too():
        with effpath.record(model):
            model(x)

    with effpath.record(model) as run:
        other = in_another_thread(record_too)
    assert isinstance(other.exception(), effpath.UnsupportedError)
    assert not run.batches and not has_hooks(model)
