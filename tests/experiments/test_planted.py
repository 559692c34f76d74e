"""The experiment on planted steps and motifs, at a tiny size."""

import pytest


@pytest.mark.filterwarnings("ignore:.*(torch.jit|typing._eval_type|negative logit)")
def test_it_prints_a_row_of_shares_for_each_model(capsys):
    pytest.importorskip("torch_geometric")
    from experiments import planted

    planted.main(["--models", "GRU", "GCNConv", "--samples", "4", "--steps", "2", "--seeds", "1"])
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[1:]]
    assert [row[0] for row in rows] == ["GRU", "GCNConv"] and rows[0][2] == "0.05"
    assert all(len(row) == 9 and all(0 <= float(each) <= 1 for each in row[1:]) for row in rows)
