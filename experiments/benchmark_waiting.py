"""How long do a text report and the explanation of one prompt take, against a script that only runs the model?

    python -m experiments.benchmark_waiting

Each job is a process of its own, so its time includes Python's imports and loading the model.
"""

import argparse
import compileall
import itertools
import resource
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import effpath
from experiments import measuring
from experiments.circuits_transformers import SUBJECTS, VERDICTS
from experiments.tables import Results

PLAIN = """
import sys, torch, transformers
kind, name, *texts = sys.argv[1:]
tokenizer, model = transformers.AutoTokenizer.from_pretrained(name), getattr(transformers, kind).from_pretrained(name)
with torch.no_grad():
    for low in range(0, len(texts), 16):
        model(**tokenizer(texts[low : low + 16], padding=len(texts) > 1, return_tensors="pt"))
"""
PROMPT = "The capital of France is"


def timed(*arguments: object) -> tuple[float, float]:
    """Seconds on the clock, and on the processors. A busy machine changes the second far less."""
    before, command = resource.getrusage(resource.RUSAGE_CHILDREN), [sys.executable, *map(str, arguments)]
    clock = measuring.seconds(partial(subprocess.run, command, check=True, capture_output=True))
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return clock, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--classifier", default="distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    parser.add_argument("--language-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--against", default=" Rome")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("experiments/out"))
    given = parser.parse_args()
    results, rows = Results(given.out, "benchmark_waiting"), {}
    compileall.compile_dir(Path(effpath.__file__).parent, quiet=1)  # as installing does for every package
    pairs = itertools.product(VERDICTS, (*SUBJECTS, "The play", "Our hotel by the sea"))
    reviews = [f"{subject} {verdict}" for verdict, subject in pairs][:64]
    with tempfile.TemporaryDirectory(dir=given.out) as folder:
        (data := Path(folder, "reviews.csv")).write_text(
            "".join(f'"{each}"\n' for each in ["text", *reviews])
        )
        jobs = {
            f"`effpath report`, {len(reviews)} reviews": (
                ["AutoModelForSequenceClassification", given.classifier, *reviews],
                ["report", "--model", f"hf:{given.classifier}", "--data", data],
            ),
            "`effpath explain`, one prompt": (
                ["AutoModelForCausalLM", given.language_model, PROMPT],
                ["explain", "--model", f"hf:{given.language_model}", PROMPT, "--against", given.against],
            ),
        }
        page = ["--out", Path(folder, "page.html"), "--force"]
        for name, (plain, command) in jobs.items():
            turns = [
                (*timed("-c", PLAIN, *plain), *timed("-m", "effpath", *command, *page))
                for _ in range(given.rounds)
            ]
            plain_clock, plain_cpu, clock, cpu = map(statistics.median, zip(*turns))
            rows[name] = {
                "plain script": f"{plain_clock:.1f} s",
                "effpath": f"{clock:.1f} s",
                "ratio": f"{clock / plain_clock:.1f}",
                "ratio of CPU time": f"{cpu / plain_cpu:.1f}",
            }
    results.table(f"From start to finish, medians of {given.rounds} ({measuring.machine()})", rows)


if __name__ == "__main__":
    main()
