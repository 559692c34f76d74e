import json
import re

import numpy as np
import pytest
import torch

import effpath
from effpath.effects.circuits import circuits
from effpath.report import findings, page, samples
from effpath.report.content import Content
from tests.report.digits import SCRIPT, digits
from tests.report.parsing import Parsed
from tests.report.unusual import UNUSUAL, one_class_and_no_samples
from tests.store.full_disk import failing_at_each_write


def test_the_page_links_to_nothing_and_names_stay_text(report):
    parsed = Parsed(report)
    assert all(link.startswith(("#", "data:")) for link in parsed.links)
    assert parsed.tags.count("script") == 5
    for name in (SCRIPT, "<b>$x$</b>", "<u>noisy", "<i>207", "1 of the 6 classes, which have no path"):
        assert name in parsed.text


@pytest.mark.parametrize("case", UNUSUAL)
def test_a_report_says_what_its_inputs_lack(case, tmp_path):
    given, words = case()
    effpath.write_report(out=tmp_path / "r.html", **given)
    parsed = Parsed(tmp_path / "r.html")
    notes = " ".join(json.loads((tmp_path / "r_numbers/numbers.json").read_text())["left_out"])
    assert all(each in notes and each in parsed.text for each in words), notes
    assert parsed.tags.count("script") == 5
    assert "nan" not in parsed.text.lower().replace("%", " ").split()


def test_one_sample_with_no_class_paths_gets_one_story_and_no_class_sections(tmp_path):
    effpath.write_report(None, tmp_path / "r.html", paths=digits().paths[:1])
    parsed = Parsed(tmp_path / "r.html")
    assert parsed.templates["story"] == ["0-0"]
    assert parsed.tags.count("section") == 3 and {"findings", "story", "about"} <= parsed.ids
    assert "class path" not in parsed.text
    assert [each.name for each in tmp_path.iterdir()] == ["r.html"]
    assert (tmp_path / "r.html").stat().st_size < 200_000


def test_the_verdict_leads_the_page_and_says_what_was_not_tested(report, tmp_path):
    text = " ".join(Parsed(report).text.split())
    top = text[: text.index("Why this sample?")]
    for check in digits().faithfulness.verdict.checks:
        assert f"{check.claim}." in top and check.reason[1:] in top
    few = effpath.faithfulness(digits().model, digits().x[200:203], digits().circuits[:3], shares=0.1)
    for given, said in ((few, "Only 3 samples were tested"), (None, "was not tested")):
        effpath.write_report(
            None, tmp_path / "r.html", paths=digits().paths[:3], faithfulness=given, if_exists="replace"
        )
        assert said in Parsed(tmp_path / "r.html").text.partition("Why this sample?")[0]


def test_every_card_of_a_gallery_has_its_story_and_lies_below_its_median():
    d = digits()
    paths = d.counted.annotate(labels=d.counted.targets)
    found = findings.Findings(
        Content(d.classes, paths, other=d.other, outliers=np.random.default_rng(0).random(len(paths)))
    )
    galleries, stories = samples.galleries(found), samples.story_samples(found)
    assert {(0, row) for rows in galleries.values() for row in rows} <= stories.keys()
    few = findings.Findings(Content(d.classes, paths[:14]))
    for each in (found, few):
        typicality, labels = each.typicality(0, each.sample_units[0]), each.sets[0].paths.labels
        least = [
            row for (_, row), heading in samples.story_samples(each).items() if heading.startswith("Least")
        ]
        assert least and all(typicality[row] < np.median(typicality[labels == labels[row]]) for row in least)


def test_a_box_plot_counts_the_samples_that_it_is_drawn_from():
    classes = effpath.ClassPaths.from_paths(digits().counted[digits().counted.targets < 2])
    (box, _) = effpath.report_figures(classes, paths=digits().paths)["similarity"].data
    assert box.name == f"{(digits().paths.targets < 2).sum()} of 20 samples"


def test_every_unit_that_differs_is_in_the_page_and_in_a_table(tmp_path):
    counted = digits().counted
    table = effpath.differences(counted[counted.targets == 0], counted[counted.targets == 1], unit="weight")
    differing = table[table.p < 0.05]
    assert 20 < len(differing) < 300
    effpath.write_report(digits().classes, tmp_path / "r.html", differences=table)
    text = " ".join(Parsed(tmp_path / "r.html").text.split())
    assert all(f"weight {row.unit} {row.layer}" in text for row in differing.itertuples())
    for words in (
        f"The 20 largest of the {len(differing)} that differ",
        "Fisher's",
        "different mixes of classes",
    ):
        assert words in text
    assert len((tmp_path / "r_numbers/differences.csv").read_text().splitlines()) == 1 + len(table)


def test_a_recording_stands_for_its_paths(tmp_path):
    x = digits().x[200:204]
    with effpath.record(digits().model, tmp_path / "run.h5", paths=True):
        digits().model(x)
    recorded, extracted = (
        effpath.report_figures(digits().classes, paths=paths)["similarity"].data[0].median
        for paths in (tmp_path / "run.h5", digits().paths[:4])
    )
    assert len(recorded) == 3
    assert recorded == extracted


def test_limits_keep_the_largest_classes_and_say_so(tmp_path, monkeypatch):
    monkeypatch.setattr(findings, "MOST_CLASSES", 3)
    monkeypatch.setattr(findings, "MOST_LAYER_CELLS", 1)
    monkeypatch.setattr(page, "MOST_BYTES", 1)
    classes = effpath.ClassPaths.from_paths(
        digits().counted[:10], [0, 0, 1, 2, 2, 2, 3, 3, 3, 3], units=["weight"]
    )
    effpath.write_report(classes, tmp_path / "r.html", paths=digits().paths)
    found = json.loads((tmp_path / "r_numbers/numbers.json").read_text())
    assert found["tables"]["classes"]["key"] == [0, 2, 3]
    by_layer = found["tables"]["class_pairs_by_layer"]
    assert set(zip(by_layer["class_a"], by_layer["class_b"])) == {("2", "3")}
    assert by_layer["weight_jaccard"][0] == pytest.approx(
        classes[2].jaccard(classes[3], unit="weight", layer="0")
    )
    for words in ("except for the 3 classes", "except for the 2 classes", "all but 1 of the 20 samples"):
        assert words in " ".join(found["left_out"])


@pytest.mark.parametrize("existing", ["r.html", "r_numbers/roc.csv"])
def test_only_replace_touches_an_earlier_report(existing, tmp_path):
    (tmp_path / "r_numbers").mkdir()
    old, foreign = tmp_path / existing, tmp_path / "r_numbers/notes.csv"
    old.write_text("old"), foreign.write_text("mine")
    given = one_class_and_no_samples()[0] | {"out": tmp_path / "r.html"}
    with pytest.raises(FileExistsError, match="if_exists"):
        effpath.write_report(**given)
    assert old.read_text() == "old"
    effpath.write_report(**given, if_exists="replace")
    assert not old.exists() or old.read_text("utf-8").startswith("<!doctype")
    assert foreign.read_text() == "mine"
    assert sorted(each.name for each in tmp_path.iterdir()) == ["r.html", "r_numbers"]


@pytest.mark.parametrize("earlier", [False, True])
def test_a_full_disk_is_named_and_leaves_what_was_there(earlier, tmp_path, monkeypatch):
    monkeypatch.setattr(page, "get_plotlyjs", str)
    given = one_class_and_no_samples()[0] | {"out": tmp_path / "r.html", "if_exists": "replace"}
    if earlier:
        effpath.write_report(**given, title="Earlier")

    def content():
        return {each: each.is_file() and each.read_bytes() for each in tmp_path.rglob("*")}

    before, failures = content(), 0
    for error in failing_at_each_write(lambda: effpath.write_report(**given), tmp_path):
        assert "no room on its disk" in str(error)
        assert content() == before
        failures += 1
    assert failures > 5


def test_a_report_that_was_killed_before_its_page_appeared_can_be_written_again(tmp_path):
    given = one_class_and_no_samples()[0] | {"out": tmp_path / "r.html"}
    effpath.write_report(**given)
    (tmp_path / "r.html").rename(tmp_path / "r.html.0a1b2c3d.tmp")
    effpath.write_report(**given)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["r.html", "r_numbers"]


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        (lambda d: {"runner_up": d.runner_up}, ValueError, "no use without paths"),
        (
            lambda d: {"paths": d.paths, "runner_up": d.runner_up[::-1]},
            effpath.MismatchError,
            "different orders",
        ),
        (lambda d: {"paths": d.paths, "runner_up": d.paths}, effpath.MismatchError, "rank=2"),
        (lambda d: {"paths": d.paths, "detector": d.detector}, ValueError, "Pass runner_up"),
        (lambda d: {"paths": d.paths[:0]}, ValueError, "no samples"),
        (
            lambda d: {"paths": effpath.extract(d.model[2:], d.model[:2](d.x[:1]))},
            effpath.MismatchError,
            "'0'",
        ),
        (lambda d: {"paths": d.paths, "opposite": d.paths}, effpath.MismatchError, "direction=-1"),
        (lambda d: {"paths": d.other, "circuits": d.circuits}, effpath.MismatchError, "very same inputs"),
        (lambda d: {"paths": d.paths, "outliers": [1, 2]}, ValueError, "there are 20 paths"),
        (lambda d: {"class_circuits": d.circuits}, TypeError, "must be the ClassCircuits"),
        (lambda d: {"differences": [1]}, TypeError, "table from effpath.differences"),
        (lambda d: {"faithfulness": 0.9}, TypeError, "effpath.faithfulness"),
        (
            lambda d: {"class_circuits": circuits(d.model[2:], d.model[:2](d.x[:2])).mean("target")},
            effpath.MismatchError,
            "other model weights",
        ),
        (lambda d: {"classes": d.paths}, TypeError, "must be the ClassPaths"),
        (lambda d: {"classes": "paths.h5"}, ValueError, "paths.h5 holds SamplePaths"),
        (lambda d: {"set_names": ("a", "a")}, ValueError, "two different names"),
        (lambda d: {"out": "paths.h5", "if_exists": "replace"}, ValueError, "does not end in .html"),
    ],
)
def test_a_mistake_is_named_and_writes_nothing(change, error, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    digits().paths[:1].save("paths.h5")
    with pytest.raises(error, match=words):
        effpath.write_report(**{"classes": digits().classes, "out": "r.html"} | change(digits()))
    assert [each.name for each in tmp_path.iterdir()] == ["paths.h5"]


def test_class_paths_show_their_populated_classes_in_a_notebook(tmp_path):
    (tmp_path / "cell.html").write_text(digits().classes._repr_html_(), "utf-8")
    parsed = Parsed(tmp_path / "cell.html")
    assert parsed.tags.count("tr") == 1 + 5
    assert SCRIPT in parsed.text


def test_without_examples_the_page_holds_no_profiled_sample(tmp_path):
    pictures = {}
    for examples in (True, False):
        effpath.write_report(
            digits().classes,
            out := tmp_path / f"{examples}.html",
            paths=digits().paths[:3],
            examples=examples,
        )
        pictures[examples] = {each for each in Parsed(out).ids if re.fullmatch("p[0-9a-f]{10}", each or "")}
        assert ("The examples of what each unit responds to." in Parsed(out).text) == (not examples)
    assert len(pictures[False]) == 3 < len(pictures[True])


def test_synonyms_leave_the_page_and_stay_in_the_tables(tmp_path):
    names = ["ant, emmet", "crane, bird", "crane, machine", *map(str, range(3, 100))]
    paths = effpath.extract(torch.nn.Linear(4, 100), torch.ones(3, 4), target=[0, 1, 2], against="rest")
    paths = paths.annotate(class_names=names)
    effpath.write_report(effpath.ClassPaths.from_paths(paths, [0, 1, 2]), tmp_path / "r.html", paths=paths)
    text = Parsed(tmp_path / "r.html").text
    assert "Why ant rather than" in text and "Why crane, bird rather than" in text and "emmet" not in text
    assert (
        json.loads((tmp_path / "r_numbers/numbers.json").read_text())["tables"]["classes"]["class"]
        == names[:3]
    )
    assert effpath.show(paths[0]).title.startswith("Why ant rather than")
