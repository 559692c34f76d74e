import os
import shutil
import subprocess
import sys
from pathlib import Path

import effpath

PROGRAM = """
import torch
from effpath.kernels import compiled
print(compiled.restride(torch.arange(6), (2, 3), (1, 2)).tolist())
"""


def test_compiling_is_announced_and_needs_no_writable_folder(tmp_path):
    site = tmp_path / "site"
    shutil.copytree(
        Path(effpath.__file__).parent, site / "effpath", ignore=shutil.ignore_patterns("__pycache__")
    )
    (site / "effpath" / "kernels" / "__pycache__").touch()  # permissions do not stop root, but this does
    env = {
        name: value for name, value in os.environ.items() if name not in ("NUMBA_CACHE_DIR", "XDG_CACHE_HOME")
    }

    def run(**more):
        options = {"env": env | {"HOME": os.devnull, "PYTHONPATH": str(site)} | more, "cwd": tmp_path}
        done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, **options)
        assert done.stdout == "[0, 2, 4, 1, 3, 5]\n", done.stderr
        return done.stderr

    assert "Set NUMBA_CACHE_DIR" in run()
    assert run(NUMBA_CACHE_DIR=str(tmp_path / "cache")).count("compiling its kernels") == 1
    assert run(NUMBA_CACHE_DIR=str(tmp_path / "cache")) == ""
