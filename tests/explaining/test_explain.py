import re
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import effpath
from tests.cli.running import NAMES, run

pytestmark = pytest.mark.usefixtures("files")


def contrast(model, x, target, against):
    logits = model(x).detach()
    return (logits[range(len(x)), target] - logits[range(len(x)), against]).tolist()


def undated(file):
    return re.sub(r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d(:\d\d)?", "", Path(file).read_text())


def test_two_lines_give_the_page_of_the_command():
    Path("python").mkdir()
    model = effpath.load_model("net.py:build", weights="net.pt", class_names="names.txt")
    effpath.explain(model, "data.npz").save("python/r.html")
    run("report MODEL --data data.npz -o r.html")
    tables = sorted(Path("r_numbers").iterdir())
    assert len(tables) > 5
    for file in [Path("r.html"), *tables]:
        assert undated("python" / file) == undated(file), file


def test_a_module_with_tensors_gets_what_the_functions_give(task):
    model, x, y, _ = task
    found = effpath.explain(model, (x[:30], y[:30]), class_names=NAMES, progress=False)
    assert found.paths.scores == pytest.approx(
        effpath.extract(model, x[:30], against="rest").scores, abs=1e-5
    )
    expected = effpath.profile(model, [(x[:30], y[:30])], against="rest", progress=False)
    np.testing.assert_array_equal(found.classes.jaccard(), expected.jaccard())
    assert (found.classes.names, found.paths.labels.tolist()) == (NAMES, y[:30].tolist())
    assert "of 8" in found.verdict
    assert found._repr_html_().startswith("<iframe") and NAMES[1] not in found._repr_html_()


def test_one_sample_gets_one_story_and_classes_go_by_name(task):
    model, x, _, pixels = task
    found = effpath.explain(model, x[:1], target="plain", against="=1+1", class_names=NAMES)
    assert found.paths.scores.tolist() == pytest.approx(contrast(model, x[:1], 2, 0), abs=1e-5)
    assert found.classes is None and "Only one sample" in found.verdict and "plain" in repr(found)
    found.save("why.html")
    assert [each.name for each in Path().glob("why*")] == ["why.html"]
    assert "Jaccard" not in Path("why.html").read_text()
    with pytest.raises(FileExistsError):
        found.save("why.html")

    Image.fromarray(pixels[0]).save("one.png")
    (row,) = run("explain MODEL one.png --target plain --against 0 -o command.html")["paths"]
    assert (row["explains"], row["score"]) == ("plain", pytest.approx(found.paths[0].score))
    assert Path("command.html").is_file()


@pytest.mark.filterwarnings("ignore:.*(have no correctly predicted|guessing gives)")
def test_a_target_and_a_baseline_for_each_sample_stay_with_their_samples(task):
    model, x, y, _ = task
    x, y, pairs, targets = x[:12], y[:12], x[20:32], [NAMES[1 + row // 6] for row in range(12)]
    options = {"class_names": NAMES, "samples": 5, "progress": False}
    found = effpath.explain(model, (x, y), target=targets, against=0, baseline=pairs, **options)
    rows = [int(each) for each in found.paths.ids]
    wanted = [1 + row // 6 for row in rows]
    assert found.paths.scores.tolist() == pytest.approx(contrast(model, x[rows], wanted, 0), abs=1e-5)
    expected = effpath.circuits(model, x[rows], target=wanted, against=0, baseline=pairs[rows])
    np.testing.assert_allclose(found.content.circuits.array, expected.array, atol=1e-4)
    assert found.classes.seen.sum() == 12


def test_a_recording_needs_no_model(task):
    model, x, y, _ = task
    with effpath.record(model, "run.h5") as recording, torch.no_grad():
        model(x[:20])
        recording.annotate(labels=y[:20])
    found = effpath.explain("run.h5", progress=False)
    assert found.paths == effpath.extract(model, x[:20], against="rest").annotate(labels=y[:20])
    assert "not tested" in found.verdict


def test_a_class_that_is_named_like_a_contrast_gets_a_warning(task):
    with pytest.warns(UserWarning, match="does not mean the class of that name"):
        effpath.explain(task[0], task[1][:1], against="rest", class_names=["walk", "rest", "run"], brief=True)
