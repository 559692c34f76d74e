"""Full disks, kills, odd characters and narrow consoles."""

import signal
import subprocess
import sys
from pathlib import Path

import networkx as nx
import numpy as np
import pytest
import torch
from click.testing import CliRunner
from torch import nn

import effpath
from effpath.cli import main
from tests.cli.running import MODEL, NET, invoke, refusal, run
from tests.store.full_disk import disk_full

pytestmark = pytest.mark.usefixtures("files")


@pytest.mark.parametrize(
    "command",
    [
        "record MODEL --data data.npz --limit 4 --batch-size 2 -o out.h5",
        "export p.h5 --sample 0 -o out.graphml",
        "export p.h5 --sample 0 -o out.gexf",
        "export p.h5 --sample 0 -o out.csv",
        "outliers --data p.h5 --csv out.csv",
    ],
)
def test_a_full_disk_is_named_and_publishes_nothing(task, command):
    effpath.extract(task[0], task[1][:6]).save("p.h5")
    out = Path(command.split()[-1])
    for write in [0, 1, 2, 4, 8, 16, 32]:
        with disk_full(write, for_good=True):
            result = invoke(command)
        if result.exit_code == 0:
            break
        last = result.stderr.splitlines()[-1]
        assert f"{out} could not be written: there is no room" in last
        assert ("--resize" in last, result.exit_code, out.exists()) == (False, 1, False)
    assert write > 0
    assert not list(Path().glob("*.tmp"))


KILLED = """
import os, signal

def killed():
    def check(module, args):
        if os.path.exists("kill") and len(args[0]) == 5:
            os.kill(os.getpid(), signal.SIGKILL)

    model = build()
    model.register_forward_pre_hook(check)
    return model
"""


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs SIGKILL")
def test_a_killed_report_can_be_run_again(task):
    Path("net.py").write_text(NET + KILLED)
    Path("kill").touch()
    np.save("five.npy", task[3][:5])
    model = MODEL.replace(":build", ":killed")
    command = f"report {model} --data data.npz --other five.npy --limit 12 -o r.html"
    assert subprocess.run([sys.executable, "-m", "effpath", *command.split()]).returncode == -signal.SIGKILL
    Path("kill").unlink()
    assert run(command)["samples"] == 12
    assert sorted(each.name for each in Path().glob("r[._]*")) == ["r.classes.h5", "r.html", "r_numbers"]
    assert "--force" in refusal(command)


@pytest.mark.parametrize(("suffix", "read"), [("graphml", nx.read_graphml), ("gexf", nx.read_gexf)])
def test_control_characters_in_names_leave_a_graph_readable(suffix, read):
    model = nn.Sequential()
    model.add_module("fc\x1b", nn.Linear(8, 8))
    model.add_module("fc\x00", nn.Linear(8, 2))
    paths = effpath.extract(model, torch.randn(20, 8), target=0).annotate(class_names=["cat\x1b", "dog"])
    (classes := effpath.ClassPaths.from_paths(paths)).save("c.h5")
    run(f"export c.h5 --class 0 -o g.{suffix}")
    graph, expected = read(f"g.{suffix}"), classes[0].to_networkx(level="channel")
    assert (graph.name, len(graph), graph.size()) == (r"cat\x1b", len(expected), expected.size())
    assert {r"fc\x1b", r"fc\x00"} <= set(nx.get_node_attributes(graph, "layer").values())


def test_a_console_that_is_not_utf_8_gets_escapes(task):
    effpath.extract(task[0], task[1][:1], target=0).annotate(class_names=["蜂", "é", "c"]).save("p.h5")
    result = CliRunner(charset="cp1252").invoke(main, ["info", "p.h5"], catch_exceptions=False)
    assert (result.exit_code, r"\u8702" in result.stdout) == (0, True)
