"""The methods that the experiments on relevance paths compare, and the options that those share."""

import argparse
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import effpath

WALK, RANDOM = "The paper's walk", "Random"
GRADIENT, INTEGRATED = "Gradient × value", "Integrated gradients, 5 steps"
REPORTED = {
    GRADIENT: {"rule": "gradient"},
    INTEGRATED: {"rule": "gradient", "steps": 5},
    "RelP": {"rule": "relp"},
    "AttnLRP": {"rule": "attnlrp"},
}
TRIED = REPORTED | {
    "RelP, 3 steps": {"rule": "relp", "steps": 3},
    "AttnLRP, 3 steps": {"rule": "attnlrp", "steps": 3},
}


def parser(description: str | None, samples: int) -> argparse.ArgumentParser:
    found = argparse.ArgumentParser(description=description)
    found.add_argument("--samples", type=int, default=samples)
    found.add_argument(
        "--choose", action="store_true", help="try more settings, on other samples than those reported"
    )
    found.add_argument("--out", type=Path, default=Path("experiments/out"))
    return found


def selections(choose: bool, neurons: int = 200) -> dict[str, effpath.Relevance]:
    return {
        name: effpath.Relevance(neurons, **each) for name, each in (TRIED if choose else REPORTED).items()
    }


def walk_map(model: Any, x: Any, **question: Any) -> np.ndarray:
    """The signed map of the paper's walk at θ = 0.5: the paths for and against."""
    with warnings.catch_warnings(action="ignore"):  # that this is a poor map is what is being measured
        sides = (effpath.extract(model, x, direction=sign, **question) for sign in (1, -1))
        return sum(np.stack([path.input_map(signed=True) for path in side]) for side in sides)


def walk_neurons(path: Any, like: Any, count: int) -> pd.DataFrame:
    """A path of the paper's walk as a table of the neurons of ``like``, ranked by the size of their synapses."""
    rows = []
    for name in like.weighted_layers:
        port = like.layer_table.named(name).output
        made = path.layer_table[path.layer_table.index(name, alias=True)].name
        size = np.zeros(port.size)
        for reader in path.layer_table:
            for operand, source in enumerate(reader.sources):
                if source.name == made:
                    size += abs(path.to_sparse(reader.name, operand=operand)).sum(0)
        index = np.argsort(-size)[: min(count, np.count_nonzero(size))]
        rows.append(_table(port, index).assign(size=size[index]))
    return _like(pd.concat(rows).nlargest(count, "size"), like)


def random_neurons(like: Any, count: int, random: np.random.Generator) -> pd.DataFrame:
    ports = [like.layer_table.named(name).output for name in like.weighted_layers]
    drawn = random.multivariate_hypergeometric([port.size for port in ports], count)
    tables = [_table(port, random.choice(port.size, n, replace=False)) for port, n in zip(ports, drawn)]
    return _like(pd.concat(tables), like)


def _table(port: Any, index: np.ndarray) -> pd.DataFrame:
    stride = port.channel_stride
    position = index // (stride * port.channels) * stride + index % stride
    return pd.DataFrame({"layer": port.name, "unit": port.channel_of(index), "position": position})


def _like(table: pd.DataFrame, path: Any) -> pd.DataFrame:
    table.attrs = path.table().attrs
    return table


def mean_and_error(values: Any) -> str:
    return f"{np.mean(values):.2f} ± {np.std(values, ddof=1) / len(values) ** 0.5:.2f}"
