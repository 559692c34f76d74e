"""Recurrent layers and cells, against the same arithmetic in plain Python."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence, pad_packed_sequence, pad_sequence

import effpath
from tests.helpers import Lambda, assert_same_synapses, pairs

KINDS = {
    "lstm": lambda **options: nn.LSTM(3, 5, **options),
    "projected": lambda **options: nn.LSTM(3, 7, proj_size=5, **options),
    "gru": lambda **options: nn.GRU(3, 5, **options),
    "tanh": lambda **options: nn.RNN(3, 5, **options),
    "relu": lambda **options: nn.RNN(3, 5, nonlinearity="relu", **options),
}
CELLS = {"lstm": nn.LSTMCell, "gru": nn.GRUCell, "tanh": nn.RNNCell}
pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


def final(state):
    hidden = state[0] if isinstance(state, tuple) else state
    return hidden.transpose(0, 1).flatten(1)


def classifier(kind, **options):
    """It reads the final state of every layer and direction."""
    rnn = KINDS[kind](**{"batch_first": True} | options)
    head = nn.Linear(5 * rnn.num_layers * (1 + rnn.bidirectional), 3)
    return Lambda(lambda m, x: m.head(final(m.rnn(x)[1])), rnn=rnn, head=head).double()


def sentences(*lengths):
    return [torch.randn(length, 3, dtype=torch.float64) for length in lengths]


def critical(terms, direction, theta):
    """The keys of the critical terms, by the definition."""
    goal, reached = theta * direction * sum(terms.values()), 0
    for key, term in sorted(terms.items(), key=lambda item: -direction * item[1]):
        if direction * term <= 0:
            return
        yield key
        if (reached := reached + direction * term) >= goal and theta < 1:
            return


def reference(rnn, head, x, target, theta):
    """The (time, weight) pairs on the path in the input's matrix and in the state's, for one LSTM or GRU layer."""
    size, lstm = rnn.hidden_size, isinstance(rnn, nn.LSTM)
    h = c = torch.zeros(size).double()
    steps = []
    for row in x:
        ih, hh = rnn.weight_ih_l0 @ row + rnn.bias_ih_l0, rnn.weight_hh_l0 @ h + rnn.bias_hh_l0
        gates, ih, hh = (ih + hh).sigmoid().split(size), ih[2 * size : 3 * size], hh[2 * size : 3 * size]
        reset, keep, write = (1, gates[1], gates[0]) if lstm else (gates[0], gates[1], 1 - gates[1])
        new = (ih + reset * hh).tanh()
        steps.append(
            {
                "x": row,
                "h": h,
                "ih": ih,
                "hh": hh,
                "reset": reset * hh,
                "keep": keep,
                "write": write * new,
                "new": new,
            }
        )
        c = keep * c + write * new
        h = gates[3] * c.tanh() if lstm else c
    torch.testing.assert_close(h, rnn(x)[0][-1])

    logit = head(h)[target].sign()
    states = {(len(x) - 1, j) for j in critical(dict(enumerate(head.weight[target] * h)), logit, theta)}
    after, candidates, found = [*(step["h"] for step in steps[1:]), h], set(), {"ih": set(), "hh": set()}
    for t, step in reversed(list(enumerate(steps))):
        for j in (j for j in range(size) if (t, j) in states):
            terms = {
                s: steps[s]["write"][j] * np.prod([float(u["keep"][j]) for u in steps[s + 1 : t + 1]])
                for s in range(t + 1)
            }
            candidates |= {(s, j) for s in critical(terms, after[t][j].sign(), theta)}
        for j in (j for j in range(size) if (t, j) in candidates):
            for side in critical({"ih": step["ih"][j], "hh": step["reset"][j]}, step["new"][j].sign(), theta):
                source, row = step["x" if side == "ih" else "h"], 2 * size + j
                terms = dict(enumerate(getattr(rnn, f"weight_{side}_l0")[row] * source))
                for k in critical(terms, step[side][j].sign(), theta):
                    found[side].add((t, row * len(source) + k))
                    states |= {(t - 1, k)} if side == "hh" else set()
    return found


@pytest.mark.parametrize("kind", ["lstm", "gru"])
@pytest.mark.parametrize("theta", [0.5, 0.9])
@torch.no_grad()
def test_paths_follow_the_definition(kind, theta, device):
    model, x = classifier(kind), torch.stack(sentences(6, 6, 6))
    model.rnn.weight_hh_l0 *= 5
    model.rnn.weight_ih_l0 /= 4  # so that the path also goes through the state's matrix
    expected = [reference(model.rnn, model.head, row, model(row[None]).argmax(), theta) for row in x]
    assert any(each["hh"] for each in expected)
    for path, right in zip(effpath.extract(model.to(device), x, theta=theta), expected):
        for side, width in (("ih", 3), ("hh", 5)):
            rows = len(model.rnn.weight_ih_l0)
            found = {(t // rows, t % rows * width + s % width) for s, t in pairs(path, f"rnn.{side}_l0")}
            assert found == right[side]
            assert set(path.weights(f"rnn.{side}_l0")) == {weight for _, weight in found}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("bias", [True, False])
@torch.no_grad()
def test_stacked_bidirectional_layers_hold_torchs_own_values(kind, bias):
    model = classifier(kind, num_layers=2, bidirectional=True, bias=bias)
    x = torch.stack(sentences(4, 4))
    for path, outputs in zip(effpath.extract(model, x, theta=1), model.rnn(x)[0]):
        for layer, own in (
            ("rnn.hidden_l1", outputs[:, :5]),
            ("rnn.hidden_l1_reverse", outputs[:, 5:].flip(0)),
        ):
            states = torch.cat([torch.zeros(1, 5), own]).flatten()  # the initial state comes first
            assert len(path.neurons(layer))
            np.testing.assert_allclose(path.activations(layer), states[path.neurons(layer)])
        weights = {name.replace("weight_", "") for name, _ in model.named_parameters() if "weight_" in name}
        assert set(path.weighted_layers) == {"head", *weights}
        assert path.input_map().shape == (4,) and path.input_map().any()


def packing(m, padded, lengths):
    packed = pack_padded_sequence(padded, lengths, batch_first=True, enforce_sorted=False)
    return m.head(final(m.rnn(packed)[1]))


@pytest.mark.parametrize("kind", KINDS)
def test_packed_sequences_get_the_paths_that_each_gets_alone(kind):
    model, rows = classifier(kind, num_layers=2, bidirectional=True), sentences(2, 5, 1, 3)
    alone = [effpath.extract(model, each[None], theta=0.9)[0] for each in rows]
    packer = Lambda(packing, rnn=model.rnn, head=model.head)
    inside = effpath.extract(
        packer, (pad_sequence(rows, batch_first=True), torch.tensor([2, 5, 1, 3])), theta=0.9
    )
    given = effpath.extract(model, pack_sequence(rows, enforce_sorted=False), theta=0.9)
    for paths in (inside, given):
        assert_same_synapses(paths, alone)
        for path, right, row in zip(paths, alone, rows):
            np.testing.assert_allclose(path.input_map()[: len(row)], right.input_map())
    assert [len(path.input_map()) for path in given] == [2, 5, 1, 3]


def test_outputs_that_are_padded_again_and_pooled():
    def pooled(m, x):
        outputs = m.rnn(x)[0]
        return m.head((outputs if torch.is_tensor(x) else pad_packed_sequence(outputs, True)[0]).sum(1))

    model, rows = (
        Lambda(pooled, rnn=KINDS["lstm"](batch_first=True), head=nn.Linear(5, 3)).double(),
        sentences(4, 2, 2),
    )
    alone = [effpath.extract(model, each[None])[0] for each in rows]
    assert_same_synapses(effpath.extract(model, pack_sequence(rows)), alone)


def test_time_first_and_unbatched_layouts():
    model, x = classifier("gru"), torch.stack(sentences(4, 4, 4, 4))
    expected = effpath.extract(model, x, theta=0.9)
    unbatched = Lambda(lambda m, x: m.head(m.rnn(x)[1]), rnn=model.rnn, head=model.head)
    assert_same_synapses(effpath.extract(unbatched, x[0], theta=0.9), expected[:1])
    model.rnn.batch_first = False
    assert_same_synapses(effpath.extract(model, x.transpose(0, 1), theta=0.9), expected)


def looping(m, x):
    state = None
    for row in x.unbind(1):
        state = m.cell(row, state)
    return m.head(state[0] if isinstance(state, tuple) else state)


def as_cell(model, kind):
    cell = CELLS[kind](3, 5).double()
    cell.load_state_dict({name.removesuffix("_l0"): each for name, each in model.rnn.state_dict().items()})
    return Lambda(looping, cell=cell, head=model.head)


@pytest.mark.parametrize("kind", CELLS)
def test_a_loop_over_a_cell_is_the_fused_layer(kind):
    model, x = classifier(kind), torch.stack(sentences(5, 5, 5))
    found, fused = (effpath.extract(each, x, theta=0.9) for each in (as_cell(model, kind), model))
    assert found[0].weighted_layers == ["cell.ih", "cell.hh", "head"]
    for path, right in zip(found, fused):
        assert pairs(path, "cell.ih") == pairs(right, "rnn.ih_l0") != []
        assert pairs(path, "cell.hh") == pairs(right, "rnn.hh_l0")
    np.testing.assert_allclose([path.input_map() for path in found], [path.input_map() for path in fused])


def stepping(m, x):
    state = None
    for t in range(x.shape[1]):
        output, state = m.rnn(m.embed(x[:, t : t + 1]).relu(), state)
    return m.head(output[:, 0])


@pytest.mark.parametrize("form", ["fused", "cell", "stepping"])
@pytest.mark.filterwarnings("ignore:.*no correctly predicted")
def test_class_paths_gather_sentences_of_all_lengths(form):
    model = classifier("lstm")
    if form == "cell":
        model = as_cell(model, "lstm")
    elif form == "stepping":
        model = Lambda(stepping, embed=nn.Linear(3, 3).double(), rnn=model.rnn, head=model.head)
    batches = [torch.stack(sentences(length, length)) for length in (3, 1 + (form == "stepping"), 6)]
    loader = [(x, model(x).argmax(1)) for x in batches]
    classes = effpath.profile(model, loader, units=("weight", "channel"), progress=False)
    paths = [path for x in batches for path in effpath.extract(model, x)]
    for layer in classes.weighted_layers:
        assert set(classes.union().weights(layer)) == {
            weight for path in paths for weight in path.weights(layer)
        }
    assert classes.samples.sum() == 6 and len(classes.weighted_layers) == 3 + (form == "stepping")


def test_an_initial_state_that_depends_on_the_input():
    def decoding(m, x):
        _, state = m.encoder(x)
        return m.head(m.decoder(torch.zeros(len(x), 2, 3).to(x), state)[0][:, -1])

    parts = {name: KINDS["gru"](batch_first=True, bias=False) for name in ("encoder", "decoder")}
    model = Lambda(decoding, head=nn.Linear(5, 3), **parts).double()
    for path in effpath.extract(model, torch.stack(sentences(4, 4))):
        assert path.input_map().sum() == pytest.approx(1)


def test_last_layers_count_tied_weights_once():
    model, x = classifier("lstm", num_layers=2), torch.stack(sentences(4, 4))
    for path, whole in zip(
        effpath.extract(model, x, select=effpath.LastLayers(3)), effpath.extract(model, x)
    ):
        assert path.weighted_layers == ["rnn.ih_l1", "rnn.hh_l1", "head"]
        assert all(pairs(path, layer) == pairs(whole, layer) for layer in path.weighted_layers)


def test_recordings_give_the_same_paths(tmp_path):
    model, x = classifier("lstm", bidirectional=True), pack_sequence(sentences(4, 2, 1))
    with effpath.record(model, tmp_path / "run.h5", paths=True, gradients=True) as run:
        logits = model(x)
        logits.sum().backward()
    expected = effpath.extract(model, x)
    assert run.samples == 3 and run.paths == expected
    torch.testing.assert_close(run["head"][1].output, logits[1])
    with effpath.load(tmp_path / "run.h5") as stored:
        assert effpath.extract(stored) == expected


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_a_trace_that_keeps_nothing(kind):
    model, x = classifier(kind), torch.stack(sentences(4, 4))
    assert not effpath.unsupported_ops(model, x) and not effpath.unsupported_ops(as_cell(model, kind), x)
    with effpath.record(model, layers="head") as run:
        logits = model(x)
    assert run["head"][1].output.equal(logits[1])


def test_dropout_between_layers_in_training_mode_is_refused():
    model = classifier("gru", num_layers=2, dropout=0.5)
    with (
        pytest.raises(effpath.UnsupportedError, match=r"rnn\.gru.*training mode"),
        torch.no_grad(),
        effpath.record(model, paths=True),
    ):
        model(torch.stack(sentences(4, 4)))


def test_a_state_that_piles_up_is_not_blamed_on_its_first_step():
    """Each step adds 0.1 to the cell and step 8 adds 0.76, which is still less than what was there before it."""
    rnn = nn.LSTM(1, 1, batch_first=True)
    with torch.no_grad():
        for each in rnn.parameters():
            each.zero_()
        rnn.bias_ih_l0[[0, 1, 3]], rnn.weight_ih_l0[2] = 20, 1
    x = torch.full((1, 10, 1), 0.1)
    x[0, 8] = 1
    (path,) = effpath.extract(Lambda(lambda m, x: m.rnn(x)[0][:, -1], rnn=rnn), x, theta=0.4)
    assert path.input_map().nonzero()[0].tolist() == [8]


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_the_map_blames_the_step_that_decides(kind):
    def marked(count):
        x, labels, steps = (
            0.3 * torch.randn(count, 10, 3),
            torch.randint(2, (count,)),
            torch.randint(1, 10, (count,)),
        )
        x[range(count), steps, labels] += 3
        return x, labels, steps

    model = Lambda(
        lambda m, x: m.head(m.rnn(x)[0][:, -1]), rnn=kind(3, 16, batch_first=True), head=nn.Linear(16, 2)
    )
    optimiser = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(80):
        x, labels, _ = marked(64)
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(x), labels).backward()
        optimiser.step()
    x, labels, steps = marked(50)
    paths = effpath.extract(model, x)
    maps = np.stack([path.input_map() for path in paths])
    assert (paths.predicted == labels.numpy()).mean() > 0.95
    assert maps[range(50), steps].mean() > 0.7 and maps[:, 0].mean() < 0.1
