"""Do GPT-2's effects find the published circuit for indirect objects (Wang et al., arXiv 2211.00593)?

    python -m experiments.circuits_ioi [--patch-each-head]

In "When Mary and John went to the store, John gave a drink to", the score is the logit of " Mary" less that of
" John". Each prompt's baseline has three other names.
"""

import argparse
import random
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy import stats
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import effpath
from experiments import measuring
from experiments.tables import Results

NAME = "openai-community/gpt2"
PUBLISHED = {
    0: (1, 10), 2: (2,), 3: (0,), 4: (11,), 5: (5, 8, 9), 6: (9,), 7: (3, 9), 8: (6, 10), 9: (0, 6, 7, 9),
    10: (0, 1, 2, 6, 7, 10), 11: (2, 9, 10),
}  # fmt: skip
INHIBITORS, NAME_MOVERS = ((7, 3), (7, 9), (8, 6), (8, 10)), ((9, 6), (9, 9), (10, 0))
TEMPLATES = (
    "When {} and {} went to the {place}, {} gave a {thing} to",
    "After {} and {} arrived at the {place}, {} handed a {thing} to",
    "While {} and {} waited at the {place}, {} passed a {thing} to",
    "Once {} and {} got to the {place}, {} offered a {thing} to",
)
NAMES = "Mary John Tom Anna Paul Sarah James Laura David Emily Mark Kate Peter Alice Daniel Rachel"
PLACES, THINGS = "store park school station office beach", "drink book ring ball key letter"


def prompts(count: int, seed: int) -> dict[str, Any]:
    """The arguments of `circuits`. The indirect object comes first in half of the prompts."""
    tokenizer, chance = AutoTokenizer.from_pretrained(NAME), random.Random(seed)
    texts, others, answers = [], [], []
    for number in range(count):
        receiver, giver, *strangers = chance.sample(NAMES.split(), 5)
        words = {"place": chance.choice(PLACES.split()), "thing": chance.choice(THINGS.split())}
        template = TEMPLATES[number // 2 % len(TEMPLATES)]
        texts.append(template.format(*((receiver, giver), (giver, receiver))[number % 2], giver, **words))
        others.append(template.format(*strangers, **words))
        answers.append(f" {receiver} {giver}")
    x, baseline, names = (tokenizer(each, return_tensors="pt").input_ids for each in (texts, others, answers))
    return {"x": x, "baseline": baseline, "target": names[:, 0], "against": names[:, 1], "scores": last}


def last(output: Any) -> Tensor:
    return output.logits[:, -1]


def difference(logits: Tensor, task: dict[str, Any]) -> float:
    rows = range(len(logits))
    return float((logits[rows, task["target"]] - logits[rows, task["against"]]).mean())


def published_among(effects: np.ndarray, count: int = 26) -> int:
    layers, heads = np.unravel_index(np.argsort(-np.abs(effects), axis=None)[:count], effects.shape)
    return sum(head in PUBLISHED.get(layer, ()) for layer, head in zip(layers, heads))


def attention_steps(circuit: effpath.Circuit) -> list[str]:
    return [layer.name for layer in circuit.units if layer.kind == "head"]


def ports(circuit: effpath.Circuit) -> dict[str, dict[str, str]]:
    graph, steps = circuit.top(40).to_networkx(), attention_steps(circuit)
    rows = {}
    for source in INHIBITORS:
        for reader in NAME_MOVERS:
            found = graph.get_edge_data(
                *(f"{steps[layer]}:{head}" for layer, head in (source, reader)), default={}
            )
            if found:
                rows["{}.{} to {}.{}".format(*source, *reader)] = {
                    port: f"{found[port]['effect']:.3f}" for port in ("query", "key", "value")
                }
    return rows


def faithfulness(
    model: nn.Module, task: dict[str, Any], circuit: effpath.Circuit
) -> dict[str, dict[str, str]]:
    """The score with only some heads kept, and with only those replaced. MLPs stay as they are."""
    steps, patch = (
        attention_steps(circuit),
        partial(effpath.patch, model, task["x"], baseline=task["baseline"], scores=last),
    )
    drawn = np.random.default_rng(0).permutation(144).reshape(12, 12)
    sets = {
        "All 144": dict.fromkeys(steps, range(12)),
        "The published 26": {name: PUBLISHED.get(layer, ()) for layer, name in enumerate(steps)},
        "The top 26": circuit.top(26, kind="head"),
        "The top 40": circuit.top(40, kind="head"),
        "26 at random": dict(zip(steps, drawn < 26)),
    }
    scores = {
        name: [difference(patch(heads, keep=keep), task) for keep in (True, False)]
        for name, heads in sets.items()
    }
    whole, none = scores["All 144"]
    return {
        name: {
            "only these kept": f"{kept:.2f}",
            "share of the heads' part": f"{(kept - none) / (whole - none):.0%}",
            "these replaced": f"{replaced:.2f}",
        }
        for name, (kept, replaced) in scores.items()
    }


@torch.no_grad()
def each_head_patched(model: nn.Module, task: dict[str, Any]) -> np.ndarray:
    """What the score really loses with each head replaced, by plain hooks."""
    projections, others = [block.attn.c_proj for block in model.transformer.h], []
    hooks = [each.register_forward_pre_hook(lambda _, args: others.append(args[0])) for each in projections]
    model(task["baseline"])
    for hook in hooks:
        hook.remove()
    whole, lost = difference(last(model(task["x"])), task), np.zeros((12, 12))
    for layer, head in np.ndindex(12, 12):
        mine = torch.arange(768) // 64 == head
        with projections[layer].register_forward_pre_hook(lambda _, args: others[layer].where(mine, args[0])):  # noqa: B023
            lost[layer, head] = whole - difference(last(model(task["x"])), task)
    return lost


def cpu_seconds(job: Callable[[], Any]) -> float:
    """The job's CPU time on one thread, which other processes change far less than they do the clock's."""
    torch.set_num_threads(1)
    start = time.process_time()
    job()
    return time.process_time() - start


def agreement(model: nn.Module, task: dict[str, Any]) -> dict[str, dict[str, str]]:
    ways = {
        "Patching each head": partial(each_head_patched, model, task),
        "Effects": lambda: effpath.circuits(model, **task, edges=False).mean().heads(),
        "Effects, 5 steps": lambda: effpath.circuits(model, **task, steps=5, edges=False).mean().heads(),
    }
    found: list[np.ndarray] = []
    rows = {}
    for name, way in ways.items():
        seconds = cpu_seconds(lambda way=way: found.append(way()))
        pair = found[0].ravel(), found[-1].ravel()
        rows[name] = {
            "Pearson": f"{stats.pearsonr(*pair).statistic:.3f}",
            "Spearman": f"{stats.spearmanr(*pair).statistic:.3f}",
            "published among the top 26": str(published_among(found[-1])),
            "CPU seconds": f"{seconds:.1f}",
        }
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=int, default=16)
    parser.add_argument("--draws", type=int, default=5, help="how many sets of prompts to count the heads on")
    parser.add_argument("--patch-each-head", action="store_true", help="only compare with 144 real patches")
    parser.add_argument("--out", type=Path, default=Path("experiments/out"))
    options = parser.parse_args()
    model, task = AutoModelForCausalLM.from_pretrained(NAME).eval(), prompts(options.prompts, 0)
    if options.patch_each_head:
        rows = agreement(model, task)
        Results(options.out, "circuits-patching").table(f"144 heads; {measuring.machine()}", rows)
        return
    results = Results(options.out, "circuits-ioi")
    circuit = effpath.circuits(model, **task, steps=5).mean()
    results.table(
        "Edges from the inhibition heads to the name movers, among the top 40 nodes", ports(circuit)
    )
    results.table("The logit difference with heads replaced", faithfulness(model, task, circuit))
    ways = {"Zero stand-ins": {"baseline": None}, "Baseline": {}, "Baseline, 5 steps": {"steps": 5}}
    tasks = [prompts(options.prompts, seed) for seed in range(options.draws)]
    rows = {}
    for name, way in ways.items():
        draws = [effpath.circuits(model, **task | way, edges=False).mean().heads() for task in tasks]
        rows[name] = {f"draw {number}": published_among(each) for number, each in enumerate(draws)}
        rows[name]["all together"] = published_among(np.mean(draws, 0))
    results.table("Published heads among the top 26", rows)


if __name__ == "__main__":
    main()
