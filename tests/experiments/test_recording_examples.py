import pytest

from experiments.example_recording import EXAMPLES


@pytest.mark.parametrize("example", EXAMPLES)
def test_the_examples_own_assertions_hold(example):
    example()
