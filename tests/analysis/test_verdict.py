"""Verdicts and the deletion test, on models whose right answer is known by construction."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import effpath
from effpath.analysis.faithfulness.deletion import deletion_test
from effpath.analysis.faithfulness.neurons import replaced_alone
from effpath.analysis.faithfulness.rankings import SharedInput
from effpath.analysis.faithfulness.verdict import judged
from tests.helpers import Lambda


def summing(*weights, classes=2):
    """Class 0's logit is a weighted sum of hidden units, each of which copies one input."""
    size = len(weights)
    model = nn.Sequential(nn.Linear(size, size, bias=False), nn.ReLU(), nn.Linear(size, classes, bias=False))
    model[0].weight.data = torch.eye(size)
    model[2].weight.data.zero_()[0] = torch.tensor(weights)
    return model


def statuses(verdict):
    return [each.status for each in verdict.checks]


@pytest.mark.parametrize("samples", [1, 3, 8])
def test_two_units_that_carry_the_score_are_needed_and_enough(samples):
    model, x = summing(30.0, 30.0, *[0.01] * 198), 1 + torch.rand(samples, 200) / 10
    found = effpath.circuits(model, x, target=0, against=1, edges=False)
    verdict = effpath.faithfulness(model, x, found, shares=(0.01, 0.1)).verdict
    assert statuses(verdict) == ["passed", "passed"]
    said = {
        1: ["top 2 channels moves the score", "97% as far as replacing all", "best of 9 random draws"],
        3: [
            "top 2 channels changes the answer, or moves the score 50% as far as replacing all does, in 3 of 3",
            "random ones 0 of 9",
        ],
        8: ["in 8 of 8", "random ones 0 of 16"],
    }
    assert all(words in str(verdict) for words in said[samples])
    assert verdict.scope[:6] == {1: "Only o", 3: "Only 3", 8: ""}[samples]


def test_a_share_names_the_scores_that_it_lies_between():
    """The units add 6 and 4 to a bias of -7, so the first makes 60% of the way from -7 to 3."""
    model, x = summing(6.0, *[0.04] * 100), torch.ones(1, 101)
    model[2].bias = nn.Parameter(torch.tensor([-7.0, 0]))
    found = effpath.circuits(model, x, target=0, against=1, edges=False)
    replaced, kept = (
        each.reason for each in effpath.faithfulness(model, x, found, shares=0.01).verdict.checks
    )
    assert replaced.startswith("replacing the top channel moves the score from 3.0 to −3.0, and changes")
    assert replaced.endswith("That is 60% as far as replacing all moves it, to −7.0.")
    assert kept.startswith("keeping only the top channel gives a score of −1.0")
    assert kept.endswith("That is 60% of the way from −7.0, with none kept, back to 3.0.")


def test_units_that_carry_only_a_part_are_needed_and_not_enough_and_the_failure_comes_first():
    model, x = summing(60.0, *[0.2] * 199), torch.ones(1, 200)
    found = effpath.circuits(model, x, target=0, against=1, edges=False)
    verdict = effpath.faithfulness(model, x, found, shares=(0.005, 0.02)).verdict
    assert statuses(verdict) == ["passed", "failed"]
    assert str(verdict).startswith("The channels are not enough")


def test_a_score_that_is_spread_evenly_has_no_units_that_beat_random_ones():
    model, x = summing(*[1.0] * 100), 1 + torch.rand(8, 100) / 100
    found = effpath.circuits(model, x, target=0, against=1, edges=False)
    verdict = effpath.faithfulness(model, x, found, shares=(0.1, 0.9)).verdict
    assert statuses(verdict) == ["failed", "failed"]
    assert "than random ones" in verdict.checks[0].claim


def test_a_ranking_by_chance_rarely_passes_on_one_sample():
    model, x = summing(*2.0 ** -torch.arange(12)), torch.ones(1, 12)
    (circuit,) = effpath.circuits(model, x, target=0, against=1, edges=False)
    shuffled = (replace(circuit, row=np.random.default_rng(n).permutation(circuit.row)) for n in range(30))
    found = [
        statuses(effpath.faithfulness(model, x, [each], shares=(0.25, 0.5), seed=n).verdict)
        for n, each in enumerate(shuffled)
    ]
    assert (np.array(found) == "passed").mean() <= 0.1


@pytest.mark.parametrize("wrecks", [False, True])
def test_a_broken_model_is_told_from_a_changed_answer(wrecks):
    """Without unit 0 the rival wins or, if that unit also holds the other logits down, a far class does."""
    model, x = summing(10.0, *[0.0] * 399, classes=30), torch.ones(1, 400)
    model[2].bias = nn.Parameter(torch.linspace(3, -3, 30))
    model[2].bias.data[0] = 0
    noise = wrecks * torch.linspace(0, 60, 28)
    model[2].weight.data[2:, 0] -= noise
    model[2].bias.data[2:] += noise
    found = effpath.circuits(model, x, target=0, against=1, edges=False)
    result = effpath.faithfulness(model, x, found, shares=1 / 400)
    after = result.trials["replaced"].at_step("ranked")
    assert result.replaced["ranked"].changed.tolist() == [1]
    assert after.moved[0] == pytest.approx(float(noise.std() / model(x)[0, 2:].detach().std()), abs=1e-4)
    assert (after.unrelated[0], result.broken()[0]) == (wrecks, wrecks)
    assert result.verdict.checks[0].status == ("undecided" if wrecks else "passed")
    assert ("broke the model" in result.verdict.checks[0].caveat) == wrecks


def test_paths_are_set_beside_gradient_times_value():
    model, x = summing(5.0, -9.0, 7.0, 1.0), torch.ones(1, 4)
    result = effpath.faithfulness(model, x, effpath.extract(model, x, target=0, against=1), shares=0.5)
    assert result.replaced["gradient"].score.tolist() == [-8]


def token_model():
    torch.manual_seed(0)
    parts = {"embed": nn.Embedding(9, 6), "up": nn.Linear(6, 20), "act": nn.ReLU(), "head": nn.Linear(20, 3)}
    return Lambda(lambda m, x: m.head(m.act(m.up(m.embed(x))).sum(1)), **parts), torch.randint(9, (3, 5))


@pytest.mark.parametrize("paired", [False, True])
def test_a_relevance_paths_neurons_are_replaced_at_their_own_positions(paired):
    model, x = token_model()
    given = {"baseline": x.flip(1).roll(1, 0)} if paired else {}
    paths = effpath.extract(model, x, select=effpath.Relevance(20), target=0, against=1, **given)
    result = effpath.faithfulness(model, x, paths, shares=(0.1, 0.25), batch_size=2, **given)
    hidden = [model.act(model.up(model.embed(each))).detach() for each in (x, *given.values())]
    effects = (hidden[0] - (hidden[1] if paired else 0)) * (
        model.head.weight[0] - model.head.weight[1]
    ).detach()
    ordered = effects.flatten(1).sort(descending=True).values.numpy()
    for step, count in enumerate((2, 5)):
        top = ordered[:, :count].sum(1)
        replaced, kept = (result.trials[mode].rankings["ranked"].score[step] for mode in ("replaced", "kept"))
        assert replaced == pytest.approx(paths.scores - top, abs=1e-5)
        assert kept == pytest.approx(paths.scores - ordered.sum(1) + top, abs=1e-5)
    wrong = result.trials["replaced"].rankings["wrong class"].score[0]
    assert wrong == pytest.approx(paths.scores - ordered[:, -2:].sum(1), abs=1e-5)
    assert (result.unit, list(result.kept)) == ("neuron", ["ranked", "random", "wrong class", "gradient"])
    alone = replaced_alone(model, x, paths, [path.top(2) for path in paths])
    assert np.array([list(each.values()) for each in alone]) == pytest.approx(ordered[:, :2], abs=1e-5)


def test_one_short_text_runs_as_copies_and_gets_the_results_of_a_batch():
    model, x = token_model()
    paths = effpath.extract(
        model, x, select=effpath.Relevance(20), target=0, against=1, baseline=x.flip(0, 1)
    )
    results, passes = [], []
    model.register_forward_pre_hook(lambda _, args: passes.append(len(args[0])))
    for rows in (slice(3), slice(1)):
        given = {"baseline": x.flip(0, 1)[rows]}
        trials = effpath.faithfulness(model, x[rows], paths[rows], shares=(0.1, 0.2), **given).trials
        results.append([*trials.values(), deletion_test(model, x[rows], paths[rows], **given)])
    assert 9 in passes
    for many, one in zip(*results):
        assert one.emptied == pytest.approx(many.emptied[:1], abs=1e-5)
        for name in one.rankings.keys() - {"random"}:
            assert one.rankings[name].score == pytest.approx(many.rankings[name].score[:, :1], abs=1e-5)


def test_relevance_paths_need_their_stand_ins_again_and_their_class_paths_rank_channels():
    model, x = token_model()
    paths = effpath.extract(
        model, x, select=effpath.Relevance(20), target=[0, 1, 2], against="rest", reference=x
    )
    with pytest.raises(ValueError, match="found with reference="):
        effpath.faithfulness(model, x, paths)
    classes = effpath.ClassPaths.from_paths(paths, [0, 1, 2])
    result = effpath.faithfulness(model, x, classes, target=[0, 1, 2], reference=x, shares=1)
    assert (result.units, result.unit) == (20, "channel")
    assert result.kept["ranked"].score[0] == pytest.approx(paths.scores.mean(), abs=1e-5)


def test_tests_that_share_their_input_agree_with_separate_ones_in_fewer_passes():
    model, x = token_model()
    paths = effpath.extract(
        model, x, select=effpath.Relevance(20), target=0, against=1, baseline=x.flip(0, 1)
    )
    scores, passes = [], []
    model.register_forward_pre_hook(lambda *_: passes.append(len(scores)))
    for given in (x, SharedInput(x)):
        trials = effpath.faithfulness(model, given, paths, shares=0.2, baseline=x.flip(0, 1)).trials
        both = [*trials.values(), deletion_test(model, given, paths, baseline=x.flip(0, 1))]
        scores.append([each.score.tolist() for trial in both for each in trial.rankings.values()])
    assert scores[0] == scores[1] and passes.count(1) < passes.count(0)


def test_each_sample_gets_its_own_scores_where_rankings_delete_alike():
    model, x = summing(8.0, 4, 2, 1), torch.tensor([[1.0, 1, 1, 1], [1, 3, 7, 15]])
    trial = deletion_test(model, x, effpath.extract(model, x, theta=1, target=0, against=1))
    assert trial.rankings["ranked"].score.tolist() == [[7, 34], [7, 34], [3, 20]]
    assert trial.rankings["reverse"].score.tolist() == [[14, 41], [14, 41], [12, 29]]


def test_deleting_features_gives_the_sums_without_them():
    weights = torch.arange(1.0, 11) ** 3
    model, x = summing(*weights), torch.ones(1, 10)
    trial = deletion_test(model, x, effpath.extract(model, x, theta=1, target=0, against=1))
    assert trial.rankings["ranked"].score[:, 0].tolist() == [weights[:-n].sum() for n in (1, 2, 4)]
    assert trial.rankings["reverse"].score[:, 0].tolist() == [weights[n:].sum() for n in (1, 2, 4)]
    assert trial.emptied.tolist() == [0] and len(trial.random.score) == 9


@pytest.mark.parametrize("channels_last", [False, True])
def test_a_map_of_the_bright_patch_passes_and_one_of_another_picture_fails(channels_last):
    x = torch.rand(8, 3, 28, 28) / 100
    x[:, :, :10, :10] = 1
    inner = nn.Sequential(nn.Conv2d(3, 2, 1, bias=False), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    inner[0].weight.data.zero_()[0] = 1
    model = Lambda(lambda m, x: m.inner(x.permute(0, 3, 1, 2)), inner=inner) if channels_last else inner

    def given(pictures):
        return pictures.permute(0, 2, 3, 1).contiguous() if channels_last else pictures

    right, wrong = (
        effpath.extract(model, given(each), theta=0.9, against="rest") for each in (x, x.flip(2, 3))
    )
    trial = deletion_test(model, given(x), right, batch_size=5)
    assert trial.at_step("ranked").score == pytest.approx([0.017] * 8, abs=0.005)
    assert statuses(judged(None, trial)) == ["passed"]
    assert str(judged(None, deletion_test(model, given(x), wrong))).startswith(
        "The map fails a deletion test"
    )


def test_a_random_draw_of_the_same_feature_is_a_tie_and_no_failure():
    model, x = summing(9.0, 1.0, 0.5), torch.ones(1, 3)
    (check,) = judged(
        None, deletion_test(model, x, effpath.extract(model, x, theta=1, target=0, against=1))
    ).checks
    assert check.status == "undecided" and "it was a tie" in check.caveat


def test_special_tokens_and_padding_are_never_deleted():
    embed = nn.Embedding.from_pretrained(torch.tensor([[100.0, 0], [1, 0], [2, 0], [8, 0]]))
    model = Lambda(lambda m, x: m.head(m.embed(x).sum(1)), embed=embed, head=nn.Linear(2, 2, bias=False))
    model.head.weight.data = torch.eye(2)
    x, tokens = torch.tensor([[0, 1, 3, 2, 1, 1, 0]]), [["[CLS]", "a", "b", "c", "a", "a", ""]]
    paths = effpath.extract(model, x, theta=1, target=0, against=1).annotate(tokens=tokens)
    trial = deletion_test(model, x, paths)
    assert trial.rankings["ranked"].score[:, 0].tolist() == [205, 205, 203]
    assert trial.emptied.tolist() == [200]
