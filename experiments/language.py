"""Whether the map of a fact leads to its subject, for each kind of stand-in, and whether steering changes a capital.

python -m experiments.language MODEL [rival | rest | first | alternatives | steering]
"""

import sys
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch

import effpath
from effpath.explaining.language.own_texts import OwnTexts
from effpath.sources.models import LoadedModel
from experiments.facts import CHOSEN_ON, REPORTED_ON, SUBJECT_FIRST, Fact, with_rivals
from experiments.tables import Results

CAPITALS = {"France": "Paris", "Italy": "Rome", "Spain": "Madrid", "Japan": "Tokyo"}
KNOWN_AMONG = 5


def first_token(model: LoadedModel, fact: Fact) -> int:
    return model.tokenizer.continuation(fact.prompt, fact.answer)[0]


def rival_token(model: LoadedModel, fact: Fact) -> int:
    return model.tokenizer.continuation(fact.prompt, fact.rival)[0]


def asked(model: LoadedModel, facts: Sequence[Fact]) -> dict[str, object]:
    against = [rival_token(model, fact) for fact in facts] if facts[0].rival else "rest"
    return {"target": [first_token(model, fact) for fact in facts], "against": against}


def batch(model: LoadedModel, *prompts: str | list[int]) -> dict[str, torch.Tensor]:
    return model.tokenizer.stack(list(map(model.tokenizer, prompts)))


def at_the_end(model: LoadedModel, x: dict[str, torch.Tensor]) -> torch.Tensor:
    """The logits after each prompt's last token, in a batch that is padded on the right."""
    lengths = x["attention_mask"].sum(1)
    return model.scores(x)[range(len(lengths)), lengths - 1]


def score(model: LoadedModel, fact: Fact, logits: torch.Tensor) -> torch.Tensor:
    token = first_token(model, fact)
    others = (
        logits[..., [rival_token(model, fact)]]
        if fact.rival
        else logits.index_fill(-1, torch.tensor(token), -torch.inf)
    )
    return logits[..., token] - others.logsumexp(-1)


def known(model: LoadedModel, facts: Sequence[Fact]) -> list[Fact]:
    """Those whose answer beats its rival or, without one, is among the likeliest."""
    rows = at_the_end(model, batch(model, *(fact.prompt for fact in facts)))
    return [
        fact
        for fact, logits in zip(facts, rows)
        if (
            score(model, fact, logits) > 0
            if fact.rival
            else first_token(model, fact) in logits.topk(KNOWN_AMONG).indices
        )
    ]


def on_subject(model: LoadedModel, fact: Fact, effects: np.ndarray) -> bool:
    """Whether the token of largest absolute effect is one of the subject's, and raises the score."""
    ends = np.cumsum(list(map(len, model.tokenizer.readable(model.tokenizer.encode(fact.prompt)))))
    top = np.abs(effects).argmax()
    return bool(ends[top] - 1 in fact.subject and effects[top] > 0)


def left_out(model: LoadedModel, fact: Fact) -> np.ndarray:
    """What the score loses without each token."""
    ids = model.tokenizer.encode(fact.prompt)
    x = batch(model, ids, *(ids[:place] + ids[place + 1 :] for place in range(len(ids))))
    scores = score(model, fact, at_the_end(model, x))
    return (scores[0] - scores[1:]).numpy()


def explained(model: LoadedModel, facts: Sequence[Fact]) -> Iterator[effpath.SamplePath]:
    for low in range(0, len(facts), 8):
        some = facts[low : low + 8]
        prompts = [fact.prompt for fact in some]
        yield from effpath.explain(model, prompts, **asked(model, some), brief=True, progress=False).paths


def extracted(model: LoadedModel, facts: Sequence[Fact], **options: object) -> Iterator[effpath.SamplePath]:
    x = batch(model, *(fact.prompt for fact in facts))
    return iter(effpath.extract(model, x, **asked(model, facts), **options))


def figures(model: LoadedModel, facts: Sequence[Fact], paths: Sequence[effpath.SamplePath]) -> dict[str, str]:
    def count(hits: Iterator[bool]) -> str:
        return f"{sum(hits)} of {len(facts)}"

    return {
        "The subject tops the map": count(
            on_subject(model, f, p.input_effects()) for f, p in zip(facts, paths)
        ),
        "A sink is among the first 5 neurons": count(0 in set(p.table()["position"][:5]) for p in paths),
    }


def maps(model: LoadedModel, facts: Sequence[Fact]) -> dict[str, dict[str, str]]:
    facts = known(model, facts)
    plain = extracted(model, facts, select=effpath.Relevance(rule="gradient"))
    rows = {
        "`explain`": figures(model, facts, list(explained(model, facts))),
        "Gradient × input": figures(model, facts, list(plain)),
    }
    hits = sum(on_subject(model, fact, left_out(model, fact)) for fact in facts)
    rows["Leaving one token out"] = dict(zip(rows["`explain`"], (f"{hits} of {len(facts)}", "")))
    return rows


def alternatives(model: LoadedModel) -> dict[str, dict[str, str]]:
    facts = known(model, CHOSEN_ON + REPORTED_ON + SUBJECT_FIRST)
    means = effpath.means(model, OwnTexts(model).batch())
    options = {
        "relp, means": {"select": effpath.Relevance(rule="relp"), "reference": means},
        "attnlrp, means": {"select": effpath.Relevance(rule="attnlrp"), "reference": means},
        "relp, zero": {"select": effpath.Relevance(rule="relp")},
    }
    return {
        name: figures(model, facts, list(extracted(model, facts, **each))) for name, each in options.items()
    }


def steering(model: LoadedModel) -> dict[str, dict[str, str]]:
    """For each pair of countries: does the other's capital come first, once the top neurons are reversed?"""
    pairs = [(one, other) for one in CAPITALS for other in CAPITALS if one != other][:8]
    prompt, rows = "The capital of {} is".format, {}
    for name, paired in (("With the other country as baseline", True), ("With no baseline", False)):
        wins = dict.fromkeys([(-1, 30), (-3, 5), (0, 1000), (-1, 1000)], 0)
        for low in range(0, len(pairs), 8):
            ones, others = zip(*pairs[low : low + 8])
            why = effpath.explain(
                model,
                list(map(prompt, ones)),
                target=[f" {CAPITALS[each]}" for each in ones],
                against=[f" {CAPITALS[each]}" for each in others],
                baseline=list(map(prompt, others)) if paired else None,
                select=effpath.Relevance(3000),
                brief=True,
                progress=False,
            )
            for scale, count in wins:
                with effpath.steer(model, [path.top(count) for path in why.paths], scale=scale):
                    first = model.scores(batch(model, *map(prompt, ones)))[:, -1].argmax(1)
                wins[scale, count] += int((first.numpy() == why.paths.column("against")).sum())
        rows[name] = {f"{n} at {scale}": f"{hits} of {len(pairs)}" for (scale, n), hits in wins.items()}
    return rows


@torch.no_grad()
def main(name: str, *parts: str) -> None:
    model = effpath.load_model(f"hf:{name}")
    results = Results(Path("experiments/out"), f"language-{Path(name).name}")
    tables = {
        "rival": partial(maps, facts=with_rivals(REPORTED_ON)),
        "rest": partial(maps, facts=REPORTED_ON),
        "first": partial(maps, facts=SUBJECT_FIRST),
        "alternatives": alternatives,
        "steering": steering,
    }
    for part in parts or tables:
        results.table(f"{name}: {part}", tables[part](model))


if __name__ == "__main__":
    main(*sys.argv[1:])
