"""What does `effpath report` cost from start to finish, against the model's forward passes over the same photos?

    python -m experiments.benchmark_report --photos FOLDER

Each report runs as its own process, so its time includes Python's imports, loading the model and decoding the
photos. The forward passes run on photos that are already decoded, before and after the reports.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch

import effpath
from effpath.sources.data import load_data
from effpath.sources.models import load_model
from experiments import measuring
from experiments.tables import Results

BATCH = 16  # as in the commands


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, required=True, help="A folder of class folders.")
    parser.add_argument("--model", default="timm:resnet18.a1_in1k")
    parser.add_argument("--out", type=Path, default=Path("experiments/out"))
    arguments = parser.parse_args()
    results, model = Results(arguments.out, "benchmark_report"), load_model(arguments.model)
    x = load_data(arguments.photos, model).samples.whole().x

    @torch.no_grad()
    def forward() -> float:
        return sum(measuring.seconds(partial(model, batch)) for batch in x.split(BATCH))

    def report(*options: str) -> float:
        with tempfile.TemporaryDirectory(dir=arguments.out) as folder:
            given = ["--model", arguments.model, "--data", arguments.photos, "--out", Path(folder, "r.html")]
            command = [sys.executable, "-m", "effpath", "report", *given, *options]
            return measuring.seconds(partial(subprocess.run, command, check=True, capture_output=True))

    with tempfile.TemporaryDirectory(dir=arguments.out) as folder:  # a first run also compiles the kernels
        paths = effpath.extract(model.module, x[:8], against="rest")
        classes = effpath.ClassPaths.from_paths(paths)
        effpath.write_report(classes, Path(folder, "r.html"), paths=paths, progress=False)
    before = forward()
    times = {"report --brief": report("--brief"), "report": report()}
    plain = statistics.mean([before, forward()])
    rows = {
        name: {"seconds": f"{seconds:.1f}", "forward passes": f"{seconds / plain:.1f}"}
        for name, seconds in ({"forward passes": plain} | times).items()
    }
    results.table(f"{arguments.model} on {len(x):,} photos ({measuring.machine()})", rows)


if __name__ == "__main__":
    main()
