"""Where Ctrl-C waits, and where it does not."""

import signal

import pytest

from effpath.core.interrupts import guarded, uninterrupted


def steps(events, interrupted):
    def step(name):
        if name == interrupted:
            signal.raise_signal(signal.SIGINT)
        events.append(name)

    @guarded
    def block():
        step("enter")
        try:
            yield
        finally:
            step("leave")

    return step, block


@pytest.mark.parametrize("where", ["enter", "body", "leave"])
def test_only_a_guarded_block_s_body_is_cut_short(where):
    step, block = steps(events := [], where)
    with pytest.raises(KeyboardInterrupt), block():
        step("body")
    assert events == (["enter", "body", "leave"] if where == "leave" else ["enter", "leave"])
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_guarded_block_can_decorate_a_function():
    step, block = steps(events := [], None)
    decorated = block()(step)
    decorated("one")
    decorated("two")
    assert events == ["enter", "one", "leave", "enter", "two", "leave"]


def test_an_uninterrupted_block_outlasts_several_interrupts():
    step, _ = steps(events := [], "body")
    with pytest.raises(KeyboardInterrupt), uninterrupted():
        step("body")
        step("body")
    assert events == ["body", "body"]
