"""No command loses a file, and none drops an option."""

import os
from pathlib import Path

import pytest
from PIL import Image

import effpath
from effpath.cli import main
from tests.cli.running import invoke, refusal, run

pytestmark = pytest.mark.usefixtures("files")


def contents():
    return {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()}


@pytest.mark.parametrize(
    ("command", "reader"),
    [
        ("circuit MODEL --data data.npz -o data.npz", "--data"),
        ("circuit MODEL --data data.npz -o ./pictures/../net.pt", "--weights"),
        ("circuit MODEL --data data.npz --baseline noise.npy -o hard.npy", "--baseline"),
        ("extract MODEL --data data.npz -o soft.txt", "--class-names"),
        ("prune MODEL --data data.npz --share 0.3 -o net.py", "--model"),
        ("prune --model net:build --data data.npz --share 0.3 -o net.py", "--model"),
        ("repair --model hf:hub --data data.npz --off 0:1 -o hub/model.safetensors", "--model"),
        ("extract --model timm:resnet18 --preprocess net.py:build --data data.npz -o net.py", "--preprocess"),
        ("extract MODEL --data noise.npy --labels ids.csv -o ids.csv", "--labels"),
        ("extract MODEL --data t-images-idx3-ubyte -o t-labels-idx1-ubyte", "--data"),
        ("extract MODEL --data pictures -o pictures/0/a.png", "--data"),
        ("differences r.classes.h5 --split ids.csv --csv ids.csv", "--split"),
        ("outliers --data r.classes.h5 --csv r.classes.h5", "--data"),
        ("repair MODEL --data data.npz --off 0:1 -o net.pt", "--weights"),
        ("export ids.csv -o ids.csv", "FILE"),
        ("report --data r.classes.h5 -o r.html", "--data"),
        ("report MODEL --data r_numbers/samples.csv -o r.html", "--data"),
    ],
)
def test_force_replaces_no_input(command, reader):
    others = "ids.csv r.classes.h5 r_numbers/samples.csv hub/model.safetensors pictures/0/a.png"
    for name in [*others.split(), "t-images-idx3-ubyte", "t-labels-idx1-ubyte"]:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("mine")
    os.link("noise.npy", "hard.npy")
    Path("soft.txt").symlink_to("names.txt")
    before = contents()
    assert f"which {reader} reads" in refusal(f"{command} --force")
    assert contents() == before


def test_a_result_among_the_pictures_can_be_replaced(task):
    Image.fromarray(task[3][0]).save("a.png")
    for _ in range(2):
        assert run("extract MODEL --data . -o p.h5 --force")["samples"] == 1


@pytest.mark.parametrize("command", ["prune --share 0.3", "detect"])
def test_two_outputs_need_two_names(command):
    assert "both write" in refusal(f"{command} MODEL --data data.npz -o same --csv ./same --force")
    assert not Path("same").exists()


def test_every_flag_is_off_unless_given():
    """click 8.2 switches on a flag that has any true default."""
    flags = [each for sub in main.commands.values() for each in sub.params if getattr(each, "is_flag", False)]
    assert flags and not any(isinstance(each.default, str) or each.default is True for each in flags)


@pytest.mark.parametrize("twice", ["--target 0 --target=1", "--data noise.npy", "--out other.h5"])
def test_an_option_that_takes_one_value_is_not_given_two(twice):
    result = invoke(f"extract MODEL --data data.npz -o p.h5 {twice}")
    assert (result.exit_code, "takes one value" in result.stderr) == (2, True)


def test_a_value_may_be_repeated_and_a_setting_overridden():
    result = invoke("extract MODEL --data data.npz --data data.npz --limit 9 --limit=2 -o p.h5 --out p.h5")
    assert result.exit_code == 0 and result.stderr.count("The last counts") == 1
    with effpath.load("p.h5") as paths:
        assert len(paths) == 2


def test_merge_adds_to_a_running_total(task):
    parts = [effpath.ClassPaths.from_paths(effpath.extract(task[0], x)) for x in task[1][:20].split(10)]
    parts[0].save("total.h5")
    parts[1].save("new.h5")
    assert "--force" in refusal("merge total.h5 new.h5 -o total.h5")
    assert run("merge total.h5 new.h5 -o total.h5 --force")["samples"] == 20
    with effpath.load("total.h5") as total:
        assert total == parts[0].merge(parts[1])


def test_a_report_may_read_from_the_folder_of_its_numbers():
    Path("r_numbers").mkdir()
    Path("data.npz").rename("r_numbers/data.npz")
    assert run("report MODEL --data r_numbers/data.npz --limit 9 --brief -o r.html")["samples"] == 9
    assert Path("r_numbers/data.npz").exists()


@pytest.mark.parametrize(
    ("command", "warning"),
    [("outliers --circuits --theta 0.9", "select no path"), ("prune --share 0.01 -o w.pt", "is none")],
)
def test_an_option_that_changes_nothing_gets_a_warning(command, warning):
    result = invoke(f"{command} MODEL --data data.npz --limit 30")
    assert (result.exit_code, warning in result.stderr) == (0, True)


def test_a_label_is_not_mapped_to_two_classes():
    assert (
        "one class" in invoke("extract MODEL --data data.npz --label-map a=0 --label-map a=1 -o p.h5").stderr
    )


def test_a_class_named_none_gets_a_warning():
    Path("names.txt").write_text("none\nsome\nall")
    assert (
        "does not mean the class"
        in invoke("extract MODEL --data data.npz --limit 2 --against none -o p.h5").stderr
    )


def test_export_takes_no_other_class_or_sample_than_was_named(task):
    found = effpath.circuits(task[0], task[1][:2], target=[1, 2])
    found.mean("target").save("classes.h5")
    assert run("export classes.h5 --class '#2' -o g.gexf")["path"] == "2"
    assert "has no class 0" in refusal("export classes.h5 --class 0 -o h.gexf")
    found.annotate(ids=["a", "a"]).save("twins.h5")
    assert "Several samples" in refusal("export twins.h5 --sample a -o h.gexf")
