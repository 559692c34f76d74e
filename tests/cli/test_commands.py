import csv
import json
import re
import subprocess
import sys
from pathlib import Path

import networkx as nx
import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import effpath
from effpath.cli import main
from tests.cli.running import MODEL, NAMES, NET, invoke, run

pytestmark = pytest.mark.usefixtures("files")


def synapses(paths):
    found = ((layer, path.synapses(layer)) for path in paths for layer in ("0", "3"))
    return {(layer, *pair) for layer, s in found for pair in zip(s.source.tolist(), s.target.tolist())}


def unions(task, theta=0.5, against=None):
    model, x, y, _ = task
    paths = effpath.extract(model, x, theta=theta, against=against)
    return [synapses(paths[(y.numpy() == c) & (paths.predicted == c)]) for c in range(3)]


def test_help_has_examples_and_imports_no_torch():
    code = (
        "import sys; from effpath.cli import main\n"
        "for name in [[], *([name] for name in main.commands)]: main([*name, '--help'], "
        "standalone_mode=False)\n"
        "assert not {'torch', 'numpy'} & set(sys.modules)"
    )
    text = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout
    assert text.count("  Example") == len(main.commands) + 1
    version = subprocess.run([sys.executable, "-m", "effpath", "--version"], capture_output=True, text=True)
    assert effpath.__version__ in version.stdout


def test_extract_writes_each_rank_with_what_a_report_shows(task):
    model, x, y, pixels = task
    figures = run("extract MODEL --data data.npz --rank 1 --rank 2 --theta 0.7 --batch-size 120 -o p.h5")
    assert (figures["samples"], figures["paths"], figures["accuracy"]) == (120, 240, 0.9)
    stored = effpath.load("p.h5")
    first, second = effpath.extract(model, x, theta=0.7, rank=(1, 2))
    assert [synapses([path]) for path in stored] == [synapses([path]) for path in first + second]
    assert (stored[7].id, stored[7].label, stored.class_names) == ("7", y[7], tuple(NAMES))
    np.testing.assert_array_equal(stored[7].thumbnail[..., 0], pixels[7])
    assert run("info p.h5")["ranks"] == [1, 2]

    run("extract MODEL --data noise.npy --target plain --last-layers 1 -o t.h5")
    assert {(path.target, *path.weighted_layers) for path in effpath.load("t.h5")} == {(2, "3")}


@pytest.mark.parametrize(
    ("option", "against"),
    [("rest", "rest"), ("runner-up", "runner-up"), ("plain", 2), ("0", 0), ("none", None)],
)
def test_every_way_to_paths_takes_a_contrast(task, option, against):
    model, x, y, _ = task
    given = f"--against {option} --batch-size 120"
    run(f"extract MODEL --data data.npz --target 1 {given} -o p.h5")
    assert synapses(effpath.load("p.h5")) == synapses(effpath.extract(model, x, target=1, against=against))
    if against == "rest":
        run(f"record MODEL --data data.npz --paths {given} -o run.h5")
        run(f"profile --data run.h5 {given} -o c.h5")
        with effpath.load("c.h5") as classes, effpath.load("run.h5") as recording:
            assert synapses(recording.paths) == synapses(effpath.extract(model, x, against="rest"))
            assert [synapses([path]) for path in classes.values()] == unions(task, against="rest")
            overlaps = classes.similarity(recording.paths).overall
        assert run("compare c.h5 run.h5")["mean_overlap"] == pytest.approx(overlaps.mean())
        run("extract --data run.h5 --target label -o labels.h5")
        assert effpath.load("labels.h5").targets.tolist() == y.tolist()


def test_data_recordings_stored_paths_and_shards_profile_alike(task):
    _, _, y, pixels = task
    run("record MODEL --data data.npz -o run.h5")
    run("extract --data run.h5 -o paths.h5")
    for half in range(2):
        np.savez(f"{half}.npz", x=pixels[half::2], y=y[half::2])
        run(f"profile MODEL --data {half}.npz -o {half}.h5")
    expected = unions(task)
    for command in [
        "profile MODEL --data data.npz",
        "profile --data run.h5",
        "profile --data paths.h5",
        "merge 0.h5 1.h5",
    ]:
        figures = run(f"{command} -o c.h5 --force")
        assert (figures["accuracy"], [row["name"] for row in figures["classes"]]) == (0.9, NAMES)
        with effpath.load("c.h5") as classes:
            assert [synapses([path]) for path in classes.values()] == expected


def test_record_keeps_outputs_gradients_and_paths(task):
    model, x, y, _ = task
    run("record MODEL --data data.npz --gradients --paths --compress --batch-size 60 -o run.h5")
    with effpath.load("run.h5") as recording:
        logits = model(x).detach()
        torch.testing.assert_close(recording["3"].output, logits)
        torch.testing.assert_close(recording["3"].grad_output, logits.softmax(1) - torch.eye(3)[y])
        assert synapses(recording.paths) == synapses(effpath.extract(model, x))
    run("record MODEL --data noise.npy --layer 0 -o first.h5")
    assert [row["call"] for row in run("info first.h5")["calls_of_the_first_batch"]] == ["0"]


@pytest.mark.parametrize("workers", [0, 1])
def test_an_unreadable_picture_costs_only_itself(task, workers):
    _, _, y, pixels = task
    for index in range(1, 7):
        Path(f"d/{y[index]}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels[index]).save(f"d/{y[index]}/{index}.png")
    Path("d/1/4.png").write_bytes(b"")
    result = invoke(f"profile MODEL --data d --batch-size 1 --workers {workers} -o c.h5 --json")
    assert json.loads(result.stdout)["samples"] == 5
    assert "1 of 6 samples could not be read" in result.stderr
    assert "leaving out 1/4.png" in invoke(f"extract MODEL --data d --workers {workers} -o p.h5").stderr


@pytest.mark.parametrize("options", ["--batch-size 1", "--workers 1"])
def test_an_error_in_mid_run_has_a_line_of_its_own(task, options):
    Path("any.py").write_text(NET.replace("nn.ReLU()", "nn.AdaptiveAvgPool2d(4)"))
    Path("d/0").mkdir(parents=True)
    for side in (5, 6):
        Image.fromarray(task[3][0, :side]).save(f"d/0/{side}.png")
    result = invoke(f"profile --model any.py:build --weights net.pt --data d {options} -o c.h5")
    assert re.fullmatch(r"Error: .*shape.*", result.stderr.split("\n")[-2])
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("command", ["record", "extract", "profile"])
def test_accuracy_near_chance_gets_a_warning(task, command):
    np.savez("shuffled.npz", x=task[3], y=np.arange(120) // 40)
    assert "probably wrong" in invoke(f"{command} MODEL --data shuffled.npz -o a.h5").stderr
    assert "probably wrong" not in invoke(f"{command} MODEL --data data.npz -o b.h5").output


def test_a_table_through_a_single_logit_with_normalisation_or_a_function():
    Path("line.py").write_text(
        "from torch import nn\ndef build(): return nn.Linear(2, 1)\ndef prepare(row): return (row - [10, "
        "0]) / 2"
    )
    torch.save({"weight": torch.tensor([[1.0, -1.0]]), "bias": torch.zeros(1)}, "line.pt")
    Path("t.csv").write_text("a;b;Outcome\n16;1;up\n9;2,5;down\n11;4;up\n")
    for options in ["--mean 10,0 --std 2", "--preprocess line.py:prepare"]:
        figures = run(
            f"extract --model line.py:build --weights line.pt --data t.csv --labels outcome {options} "
            "--label-map up=1 --label-map down=0 -o p.h5 --force"
        )
        paths = effpath.load("p.h5")
        assert (paths.logits.tolist(), paths.class_names) == ([2.5, -1.75, -1.5], ("down", "up"))
        assert figures["accuracy"] == pytest.approx(2 / 3)


def test_compare_agrees_with_sets(task):
    run("profile MODEL --data data.npz -o c.h5")
    run("profile MODEL --data data.npz --theta 0.9 -o wide.h5")
    run("extract MODEL --data noise.npy --rank 1 --rank 2 -o p.h5")
    sets, wide = dict(zip(NAMES, unions(task))), dict(zip(NAMES, unions(task, 0.9)))

    def jaccard(a, b):
        return pytest.approx(len(a & b) / len(a | b))

    pairs = run("compare c.h5")["pairs"]
    assert [row["jaccard"] for row in pairs] == [
        jaccard(sets[row["class"]], sets[row["other"]]) for row in pairs
    ]
    assert len(pairs) == 3
    assert all(row["differ"] == (row["jaccard"] < row["low"]) and row["low"] < row["floor"] for row in pairs)
    assert [(row["class"], row["jaccard"]) for row in run("compare c.h5 wide.h5")["classes"]] == [
        (name, jaccard(sets[name], wide[name])) for name in NAMES
    ]
    both, last = run("compare c.h5 --layer 0 --layer 3"), run("compare c.h5 --layer 3")
    assert both["pairs"] == pairs != last["pairs"] and (both["layer"], last["layer"]) == (["0", "3"], "3")
    noise = effpath.extract(task[0], torch.tensor(np.load("noise.npy")[:, None]) / 255)
    overlaps = [len(synapses([p]) & sets[NAMES[p.target]]) / len(synapses([p])) for p in noise]
    assert [row["overlap"] for row in run("compare c.h5 p.h5")["samples"]] == pytest.approx(sorted(overlaps))
    assert "and 20 more" in invoke("compare c.h5 p.h5").stdout


def test_compare_names_the_layer_at_which_two_checkpoints_part(task):
    run("extract MODEL --data data.npz --rank 1 --rank 2 -o before.h5")
    state = torch.load("net.pt")
    torch.save(state, "first.pt")
    torch.save(state | {"3.weight": state["3.weight"] + 0.01 * torch.randn(3, 64)}, "net.pt")
    run("extract MODEL --data data.npz -o after.h5")
    found = run("compare before.h5 after.h5")
    assert found["first_layer"] == "3" and [row["changed"] > 0 for row in found["layers"]] == [False, True]
    assert "The models part at layer 3" in invoke("compare before.h5 after.h5").stdout
    for weights in ("first.pt", "before.h5"):
        run(
            f"report MODEL --data data.npz --against none --samples 9 --checkpoint {weights} --brief --force -o r.html"
        )
        assert "The models part at layer 3" in Path("r.html").read_text(encoding="utf-8")


def test_export_loads_again_and_keeps_text_as_text(task):
    run("profile MODEL --data data.npz -o c.h5")
    run("extract MODEL --data data.npz -o p.h5")
    with effpath.load("c.h5") as classes:
        expected = classes[1].to_networkx(threshold=3)
    for suffix, read in [("graphml", nx.read_graphml), ("gexf", nx.read_gexf)]:
        run(f"export c.h5 --class '{NAMES[1]}' --threshold 3 -o g.{suffix}")
        graph = read(f"g.{suffix}")
        assert nx.get_edge_attributes(graph, "count") == nx.get_edge_attributes(expected, "count")
        assert graph.name == NAMES[1]
        assert "<script>" not in Path(f"g.{suffix}").read_text()
    run("export p.h5 --sample 5 --level neuron -o e.csv")
    rows = list(csv.DictReader(Path("e.csv").read_text().splitlines()))
    last = effpath.extract(task[0], task[1][5:6])[0].synapses("3")
    found = [float(row["contribution"]) for row in rows if row["target_layer"] == "3"]
    assert sorted(found) == pytest.approx(sorted(last.contribution), abs=1e-5)


def test_detect_fits_saves_and_scores(task):
    run("profile MODEL --data data.npz -o c.h5")
    run("extract MODEL --data noise.npy --rank 1 --rank 2 -o noise.h5")
    fitted = run("detect MODEL --classes c.h5 --clean data.npz --adversarial noise.h5 -o d.h5")
    assert fitted["held_out_auc"] > 0.9
    assert fitted["false_positive_rate"] <= 0.05
    scored = run("detect --detector d.h5 --data noise.h5 --csv s.csv")
    with effpath.load("d.h5") as detector:
        detector.model = task[0]
        expected = detector.suspicion(torch.tensor(np.load("noise.npy")[:, None]) / 255)
        assert scored["flagged"] == (expected > detector.threshold).sum() > 40
    rows = list(csv.DictReader(Path("s.csv").read_text().splitlines()))
    assert [float(row["suspicion"]) for row in rows] == pytest.approx(
        [expected[int(row["id"])] for row in rows]
    )
    assert {row["predicted"] for row in rows} == {"'=1+1", *NAMES[1:]}
    assert run("detect MODEL --classes c.h5 --clean data.npz --data noise.npy")["flagged"] > 40
    assert run("info d.h5")["threshold"] == fitted["threshold"]


def test_report_from_a_model_and_from_files_alone(task):
    figures = run("report MODEL --data data.npz --samples 50 -o r.html")
    assert (figures["samples"], figures["samples_scored"]) == (120, 50)
    with effpath.load("r.classes.h5") as classes:
        assert [synapses([path]) for path in classes.values()] == unions(task, against="rest")
    assert NAMES[1] not in Path("r.html").read_text()
    assert run("report MODEL --data noise.npy -o unlabelled.html")["accuracy"] is None

    run("record MODEL --data data.npz -o clean.h5")
    run("extract MODEL --data noise.npy --rank 1 --rank 2 --against rest -o static.h5")
    Path("net.py").unlink()
    run("detect --classes r.classes.h5 --clean clean.h5 -o d.h5")
    run(
        "report --classes r.classes.h5 --data clean.h5 --other static.h5 --detector d.h5 --title Offline "
        "-o f.html"
    )
    assert "<title>Offline" in Path("f.html").read_text()
    assert run("report --classes r.classes.h5 -o classes.html")["samples_scored"] == 0


def test_a_report_that_scores_most_samples_runs_only_the_others_again():
    run("profile MODEL --data data.npz --against rest -o c.h5")
    passes = []
    with nn.modules.module.register_module_forward_hook(
        lambda module, _, out: passes.append(len(out)) if isinstance(module, nn.Linear) else None
    ):
        run("report MODEL --data data.npz --samples 80 --brief -o r.html")
    assert sum(passes) == 2 + 120, "one sample tries the model out, and one shows whether it has attention"
    with effpath.load("r.classes.h5") as classes, effpath.load("c.h5") as expected:
        assert classes == expected and classes.names == expected.names


def test_a_report_follows_the_contrast_of_stored_class_paths(task):
    run("profile MODEL --data data.npz --batch-size 120 -o c.h5")
    assert run("report MODEL --data data.npz --classes c.h5 --samples 9 -o r.html")["against"] is None
    assert "differ from the class paths" not in Path("r.html").read_text()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("record MODEL --data data.npz -o c.h5", "--force"),
        ("extract MODEL --data data.npz -o c.h5", "--force"),
        ("profile MODEL --data data.npz -o c.h5", "--force"),
        ("merge c.h5 -o p.h5", "--force"),
        ("detect MODEL --classes c.h5 --clean data.npz -o p.h5", "--force"),
        ("export c.h5 --class 0 -o taken.csv", "--force"),
        ("report --classes c.h5 -o taken.html", "--force"),
        ("extract MODEL --data data.npz -o missing/x.h5", "no folder"),
        ("extract --data data.npz -o x.h5", "Give --model"),
        ("extract MODEL --data data.npz --rank 4 -o x.h5", "beyond the 3 classes"),
        ("extract MODEL --data data.npz --target bee -o x.h5", "no class 'bee'"),
        ("extract MODEL --data data.npz --resize 9 -o x.h5", "shape [1, 1, 9, 9]"),
        ("record MODEL --data data.npz --layer conv -o x.h5", "conv"),
        ("profile MODEL --data noise.npy -o x.h5", "no labels"),
        ("merge c.h5 ./c.h5 -o x.h5", "given twice"),
        ("merge c.h5 p.h5 -o x.h5", "p.h5 holds sample paths"),
        ("compare c.h5 --layer conv", "no layer 'conv'"),
        ("detect --classes c.h5 --clean p.h5", "--rank 1 --rank 2"),
        ("export c.h5 -o x.gexf", "--class"),
        ("export p.h5 --sample nobody -o x.gexf", "--sample"),
        ("export c.h5 --class 0 -o x.png", ".graphml"),
        ("export c.h5 --class 0 --level neuron --max-edges 2 -o x.gexf", "--level channel"),
        ("report MODEL --data data.npz --classes c.h5 --against rest -o x.html", "Leave out --against"),
        ("report MODEL --data data.npz --classes c.h5 --theta 0.9 -o x.html", "Leave out --theta"),
        ("extract MODEL --data data.npz --position 1 -o x.h5", "--position needs --task tokens"),
        ("extract MODEL --data noise.npy --target label -o x.h5", "needs labels"),
        ("circuit MODEL --data p.h5 -o x.h5", "holds paths"),
        ("circuit MODEL --data data.npz --baseline noise.npy -o x.h5", "has 60 for 120"),
        ("circuit MODEL --data data.npz --reference noise.npy --zero -o x.h5", "Give one"),
        ("circuit MODEL --data data.npz --baseline noise.npy --limit 9 -o x.h5", "has 60 for 120"),
        ("circuit MODEL --data data.npz --reference p.h5 -o x.h5", "both be data"),
        ("report --data p.h5 --target 0 -o x.html", "Leave out --target"),
        ("outliers --data p.h5 --theta 0.9", "selected already"),
        ("outliers --data p.h5 --against 0", "Leave out --against"),
        ("differences p.h5", "--split"),
        ("differences p.h5 --split names.txt", "none of the samples"),
        ("outliers --data p.h5 --circuits", "hold paths"),
        ("outliers --data p.h5 --csv taken.csv", "--force"),
        ("info net.pt", "not an HDF5 file"),
    ],
)
def test_a_mistake_gets_one_line_and_changes_no_file(command, message):
    run("extract MODEL --data data.npz --limit 12 -o p.h5")
    run("profile --data p.h5 -o c.h5")
    for name in ("taken.csv", "taken.html"):
        Path(name).write_text("mine")

    def contents():
        return {file: file.is_file() and file.read_bytes() for file in Path().iterdir()}

    before = contents()
    result = invoke(command)
    assert (result.exit_code, result.stdout) == (1, "")
    last = result.stderr.splitlines()[-1]
    assert last.startswith("Error: ")
    assert message in last
    assert contents() == before


def test_demo():
    figures = run("demo -o out")
    assert figures["held_out_accuracy"] > 0.95
    assert figures["overlap_of_clean_digits"] > figures["overlap_of_attacked_digits"]
    assert figures["detection_auc"] > 0.8
    with effpath.load("out/run.h5") as recording:
        assert recording.paths == effpath.extract(recording, against="rest")
    assert nx.is_directed_acyclic_graph(nx.read_graphml("out/graphs/three.graphml"))
    assert Path(figures["report"]).is_file()
    assert "--force" in invoke("demo -o out").stderr


@pytest.mark.slow
def test_profile_under_torchrun(task):
    launch = "-m torch.distributed.run --nproc-per-node 2"
    launch += " --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    command = f"{launch} -m effpath profile {MODEL} --data data.npz -o c.h5 --json"
    result = subprocess.run([sys.executable, *command.split()], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["samples"] == 120
    with effpath.load("c.h5") as classes:
        assert [synapses([path]) for path in classes.values()] == unions(task)


@pytest.mark.slow
def test_a_hugging_face_text_model_to_a_report():
    # The labels are model-labelled.
    rows = [
        "A joy.;positive",
        "Warm, funny and wise.;Positive",
        "A dull mess.;negative",
        "Too long, too loud.;negative",
    ]
    Path("reviews.csv").write_text("\n".join(["Sentence;Label", *rows]))
    model = "--model hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    figures = run(f"report {model} --data reviews.csv --batch-size 3 -o r.html")
    assert (figures["accuracy"], figures["units"]) == (1, ["weight", "channel"])
    assert "funny" in Path("r.html").read_text()


def test_the_manual_names_every_option():
    manual = set(re.findall(r"--[\w-]+", (Path(__file__).parents[2] / "docs/commands.md").read_text()))
    options = {name for command in main.commands.values() for each in command.params for name in each.opts}
    assert {name for name in options if name.startswith("--")} == manual - {
        "---",
        "--debug",
        "--help",
        "--nproc-per-node",
    }
