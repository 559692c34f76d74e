"""Do ViT's maps point at the class that is asked about?

    python -m experiments.relevance_mosaics --photos FOLDER

FOLDER has train/ and val/, each with the ImageNet classes bee (n02206856) and ant (n02219486). A mosaic has two photos
of bees on one side and two of ants on the other, and the score is bee against ant. A map scores the share of its
evidence for the asked class that lies on that class's side, each class being asked in turn. Chance is 0.5.
"""

from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional as F

import effpath
from experiments import photos
from experiments import relevance_methods as methods
from experiments.tables import Results

MODEL = "hf:google/vit-base-patch16-224"
QUESTION = {"target": 309, "against": 310}
PATCH, DELETED, REPLACED = 16, 20, 100


def mosaics(folder: Path, count: int) -> torch.Tensor:
    """Bees are on the left in even mosaics, and on the right in odd ones."""
    images, labels, _ = photos.load(folder, 112)
    random, found = np.random.default_rng(0), []
    for number in range(count):
        sides = [images[random.choice(np.flatnonzero(labels == k), 2, replace=False)] for k in (0, 1)]
        found.append(torch.cat([torch.cat(tuple(each), 1) for each in sides[:: -1 if number % 2 else 1]], 2))
    return 2 * torch.stack(found) - 1


def score_of(logits: torch.Tensor) -> float:
    return float(logits[QUESTION["target"]] - logits[QUESTION["against"]])


def on_asked_side(values: np.ndarray, bees_left: bool) -> float:
    values = values if bees_left else values[:, ::-1]
    bee, ant = (np.maximum(sign * values, 0) + 1e-30 for sign in (1, -1))
    return (bee[:, :112].sum() / bee.sum() + ant[:, 112:].sum() / ant.sum()) / 2


def without_top(x: torch.Tensor, values: np.ndarray) -> torch.Tensor:
    """The mosaic with the patches that speak most for bees in grey."""
    by_patch = F.avg_pool2d(torch.from_numpy(values.copy())[None], PATCH)
    kept = torch.ones(by_patch.numel()).index_fill_(0, by_patch.flatten().topk(DELETED).indices, 0)
    return x * F.interpolate(kept.view(1, *by_patch.shape), scale_factor=PATCH)


def main() -> None:
    parser = methods.parser(__doc__, 40)
    parser.add_argument("--photos", type=Path, required=True)
    options = parser.parse_args()
    model, random = effpath.load_model(MODEL), np.random.default_rng(0)
    table: dict = defaultdict(lambda: defaultdict(list))
    folder = options.photos / ("train" if options.choose else "val")
    for number, x in enumerate(mosaics(folder, options.samples).split(1)):
        maps = {}
        for name, select in methods.selections(choose=False).items():
            (path,) = effpath.extract(model, x, select=select, **QUESTION)
            maps[name] = path.input_map(signed=True)
            logits = effpath.patch(model, x, path.top(REPLACED))[0]
            table[name][f"fall of the score without {REPLACED} neurons"].append(path.score - score_of(logits))
            pixels = path.input_effects()
            table[name]["from the pixels' effects"].append(on_asked_side(pixels, number % 2 == 0))
        if not options.choose:
            maps[methods.WALK] = methods.walk_map(model, x, **QUESTION)[0]
            maps[methods.RANDOM] = random.normal(size=(224, 224))
        for name, values in maps.items():
            table[name]["on the asked side"].append(on_asked_side(values, number % 2 == 0))
            with torch.no_grad():
                fall = path.score - score_of(model.module(without_top(x, values)).logits[0])
            table[name][f"fall of the score without {DELETED} patches"].append(fall)
    columns = sorted(table[methods.GRADIENT], reverse=True)
    rows = {
        name: {column: methods.mean_and_error(row[column]) if column in row else "" for column in columns}
        for name, row in table.items()
    }
    results = Results(options.out, "relevance_mosaics" + "_choice" * options.choose)
    results.table(f"{options.samples} mosaics, ± the standard error", rows)


if __name__ == "__main__":
    main()
