"""Runs a command in this process, on the files of the ``files`` fixture."""

import json
import shlex

from click.testing import CliRunner

from effpath.cli import main

NET = """
from torch import nn

def build():
    return nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(64, 3))
"""
MODEL = "--model net.py:build --weights net.pt --class-names names.txt"
NAMES = ["=1+1", "<script>alert(1)</script>", "plain"]


def invoke(command):
    return CliRunner().invoke(main, shlex.split(command.replace("MODEL", MODEL)), catch_exceptions=False)


def run(command):
    result = invoke(f"{command} --json")
    assert result.exit_code == 0, result.output
    assert "the report has no" not in result.stderr or "no weighted layer before" in result.stderr, (
        result.stderr
    )
    return json.loads(result.stdout)


def refusal(command):
    """The one line that a failed command ends with."""
    result = invoke(command)
    assert result.exit_code == 1, result.output
    return result.stderr.splitlines()[-1]
