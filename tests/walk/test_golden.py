"""The synapses that the paper authors' extractor selects."""

import numpy as np
import pytest

import effpath
from tests.helpers import golden


@pytest.mark.parametrize("name", ["lenet", "residual", "branches"])
@pytest.mark.parametrize(("theta", "rank"), [(0.2, 1), (0.5, 1), (0.9, 1), (0.5, 2)])
def test_every_synapse_is_reproduced(name, theta, rank, device):
    model, inputs, data = golden(name)
    paths = effpath.extract(model.to(device), inputs, theta=theta, rank=rank)
    prefix = f"synapses/{theta}/{rank}/"
    expected = {key.removeprefix(prefix): data[key] for key in data if key.startswith(prefix)}
    assert set(expected) == set(paths[0].weighted_layers)
    for layer, rows in expected.items():
        found = [(i, path.synapses(layer)) for i, path in enumerate(paths)]
        found = np.concatenate([np.column_stack([np.full(len(s), i), s.source, s.target]) for i, s in found])
        assert sorted(map(tuple, found.tolist())) == sorted(map(tuple, rows.tolist())), layer
