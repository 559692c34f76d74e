"""The circuits' experiments, at small settings."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import effpath

pytest.importorskip("captum")
from experiments import cifar, circuits_cifar, circuits_ioi

pytestmark = pytest.mark.slow


def test_gpt2s_inhibition_heads_feed_the_name_movers_queries():
    model, task = AutoModelForCausalLM.from_pretrained(circuits_ioi.NAME), circuits_ioi.prompts(4, 0)
    circuit = effpath.circuits(model, **task).mean()
    assert len(circuit.table("edges")["effect"]) == 32_491
    assert circuits_ioi.published_among(circuit.heads()) >= 13  # chance is 4.7
    query, key, value = np.array(
        [list(row.values()) for row in circuits_ioi.ports(circuit).values()], float
    ).sum(0)
    assert query > 5 * max(abs(key), abs(value))


def test_captums_gradient_times_activation_is_the_effect_with_zero_stand_ins():
    model, x = cifar.ResNet20().eval(), torch.rand(2, 3, 32, 32)
    found = effpath.circuits(model, x, reference=x, edges=False)
    assert len(found.units) == 688
    (gradients, conductance) = circuits_cifar.captum_rankings(model, x, found, x * 0).values()
    np.testing.assert_allclose(effpath.circuits(model, x, edges=False).array, gradients, atol=1e-5)
    assert conductance.shape == (2, 688)
