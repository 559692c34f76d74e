"""Are the circuits of pretrained transformers faithful?

    python -m experiments.circuits_transformers --photos FOLDER

ViT-B/16 sees photos, and DistilBERT short reviews. Stand-ins are the means over other inputs.
Each table's plot is written beside it, as a web page.
"""

import argparse
import itertools
from pathlib import Path
from typing import Any

from torch import nn
from transformers import AutoModelForImageClassification, AutoModelForSequenceClassification, AutoTokenizer

import effpath
from experiments import photos
from experiments.tables import Results

SUBJECTS = ("The film", "Her new novel", "This restaurant", "The last episode of the series")
VERDICTS = (
    "is wonderful.", "is a dull mess.", "made me smile all evening.", "left me bored and cross.",
    "is better than I hoped.", "is not worth your money.", "has real warmth and wit.", "goes nowhere, slowly.",
    "deserves every prize it won.", "feels cheap and tired.", "is never boring.", "fails at nearly everything.",
)  # fmt: skip
SHARES = {"head": (0.05, 0.1, 0.2, 0.5), "channel": (0.001, 0.01, 0.1)}


def distilbert(_: argparse.Namespace) -> tuple[nn.Module, Any, Any]:
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    reviews = [f"{subject} {verdict}" for verdict, subject in itertools.product(VERDICTS, SUBJECTS)]
    tokenizer = AutoTokenizer.from_pretrained(name)
    x, others = (tokenizer(part, padding=True, return_tensors="pt") for part in (reviews[:32], reviews[32:]))
    return AutoModelForSequenceClassification.from_pretrained(name), x, others


def vit(options: argparse.Namespace) -> tuple[nn.Module, Any, Any]:
    stride = max(1, len(list(options.photos.glob("*/*"))) // (2 * options.images))
    images = photos.load(options.photos, 224, stride)[0][: 2 * options.images] * 2 - 1
    return (
        AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224"),
        images[::2],
        images[1::2],
    )


def main() -> None:
    models = {"DistilBERT": distilbert, "ViT": vit}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, help="an image folder; without it, only DistilBERT runs")
    parser.add_argument("--images", type=int, default=6)
    parser.add_argument("--only", choices=models)
    parser.add_argument("--unit", choices=SHARES)
    parser.add_argument("--shares", type=float, nargs="+", help="of the units, in place of the usual ones")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--out", type=Path, default=Path("experiments/out"))
    options = parser.parse_args()
    results = Results(options.out, "circuits-transformers")
    for title in [options.only] if options.only else models if options.photos else ["DistilBERT"]:
        model, x, others = models[title](options)
        found = effpath.circuits(model, x, reference=others, steps=options.steps, edges=False)
        for unit in [options.unit] if options.unit else SHARES:
            shares = options.shares or SHARES[unit]
            result = effpath.faithfulness(model, x, found, unit=unit, shares=shares)
            result.plot().write_html(options.out / f"faithfulness-{title}-{unit}s.html")
            rows = {
                f"{mode}, {ranking}": {
                    f"{share:.1%}": f"{score:.1f} ({changed:.0%})"
                    for share, score, changed in zip(result.shares, curve.score, curve.changed)
                }
                for mode in ("replaced", "kept")
                for ranking, curve in getattr(result, mode).items()
            }
            what = f"{result.samples} samples, {result.units:,} {unit}s, log odds {result.score:.1f}"
            results.table(f"{title}, steps={options.steps}, {what}: log odds (predictions changed)", rows)


if __name__ == "__main__":
    main()
