"""Do DistilBERT's maps find the deciding words, and do its class paths tell the classes apart?

    python -m experiments.relevance_reviews

The reviews are made from templates. A mixed one has one word of praise and one of blame, and the score is POSITIVE
against NEGATIVE. Stand-ins are zero.
"""

import itertools
import warnings
from typing import Any

import numpy as np
import torch

import effpath
from experiments import relevance_methods as methods
from experiments.tables import Results

MODEL = "hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english"
PRAISE = {
    "reported": "wonderful brilliant superb excellent charming delightful beautiful fantastic terrific marvelous "
    "gorgeous splendid stunning lovely magnificent outstanding remarkable impressive enjoyable fascinating "
    "thrilling exquisite graceful inspiring amazing",
    "chosen": "great good perfect clever elegant pleasant fabulous incredible touching witty",
}
BLAME = {
    "reported": "awful terrible dreadful horrible boring dull clumsy tedious lousy pathetic stupid miserable "
    "disappointing pointless ridiculous annoying bland lifeless ugly worthless disgusting mediocre lame sloppy weak",
    "chosen": "bad poor useless shallow messy irritating dumb stale disastrous painful",
}
PARTS = ["acting", "plot", "music", "dialogue", "ending", "script", "cast", "story"]
MIXED = (
    "we saw this film on a tuesday in the old cinema downtown : the {} was {} and the {} was {} .",
    "my sister and i watched it at home last week , and the {} was {} while the {} was {} to us .",
    "the {} of this two hour movie about a family in ohio is {} , and its {} is {} from the first scene .",
)
PLAIN = (
    "the {} was {} .",
    "i thought that the {} was {} .",
    "this is a film whose {} is {} from start to end .",
)
GROUP, OWN_WORDS, DELETED = 12, 5, 2
QUESTION = {"target": 1, "against": 0}


def mixed_reviews(split: str, count: int, random: np.random.Generator) -> tuple[list[str], list[list[str]]]:
    """The reviews, and each one's word of praise and of blame."""
    reviews, words = [], []
    for number in range(count):
        words.append([random.choice(each[split].split()) for each in (PRAISE, BLAME)])
        parts, order = random.choice(PARTS, 2, replace=False), random.permutation(words[-1])
        reviews.append(MIXED[number % len(MIXED)].format(parts[0], order[0], parts[1], order[1]))
    return reviews, words


def maps(model: Any, split: str, count: int) -> dict[str, dict[str, str]]:
    random, tokenizer = np.random.default_rng(0), model.tokenizer.inner
    reviews, words = mixed_reviews(split, count, random)
    x = dict(tokenizer(reviews, padding=True, return_tensors="pt", return_token_type_ids=False))
    ids, rows = x["input_ids"], np.arange(count)
    deciding = np.array(
        [
            [row.index(tokenizer.tokenize(word)[0]) for word in pair]
            for pair, row in zip(words, _tokens(tokenizer, ids))
        ]
    )
    is_word = ~np.isin(ids, tokenizer.all_special_ids)

    def score_without(places: np.ndarray) -> np.ndarray:
        mask = x["attention_mask"].scatter(1, torch.from_numpy(places.copy()), 0)
        with torch.no_grad():
            return model.module(ids, mask).logits.diff()[:, 0].numpy()

    whole = score_without(np.empty((count, 0), np.int64))
    removal = np.stack([whole - score_without(deciding[:, [side]]) for side in (0, 1)], 1)
    found = {
        name: np.stack(
            [p.input_map(signed=True) for p in effpath.extract(model, x, select=select, **QUESTION)]
        )
        for name, select in methods.selections(split == "chosen").items()
    }
    found[methods.WALK] = methods.walk_map(model, x, **QUESTION)
    found[methods.RANDOM] = random.normal(size=ids.shape) * x["attention_mask"].numpy()
    table, side = {}, np.sign(whole)
    for name, values in found.items():
        top = np.argsort(np.where(is_word, -values * side[:, None], np.inf), 1)[:, :DELETED]
        table[name] = {
            "the deciding words are the extremes": np.c_[values.argmax(1), values.argmin(1)] == deciding,
            "their signs are those of removal": np.sign(values[rows[:, None], deciding]) == np.sign(removal),
            f"predictions changed by deleting {DELETED} tokens": (np.sign(score_without(top)) != side)[
                :, None
            ],
        }
    return {
        name: {k: methods.mean_and_error(v.mean(1)) for k, v in row.items()} for name, row in table.items()
    }


def _tokens(tokenizer: Any, ids: torch.Tensor) -> list[list[str]]:
    return [tokenizer.convert_ids_to_tokens(row) for row in ids.tolist()]


def class_paths(model: Any, split: str) -> dict[str, dict[str, str]]:
    """Groups of reviews of one class, each group with words that no other has."""
    random, reviews, labels = np.random.default_rng(1), [], []
    for label, words in enumerate((BLAME[split].split(), PRAISE[split].split())):
        for own in np.reshape(words, (-1, OWN_WORDS)):
            reviews += [PLAIN[n % 3].format(random.choice(PARTS), own[n % OWN_WORDS]) for n in range(GROUP)]
            labels.append(label)
    data, groups = effpath.load_data(reviews, model), np.arange(len(labels)).repeat(GROUP)
    question = {"target": np.repeat(labels, GROUP), "against": "rest"}
    pairs = np.array(list(itertools.combinations(range(len(labels)), 2)))
    same = np.equal(*np.take(labels, pairs).T)
    indices = {}
    for name, select in (
        methods.selections(split == "chosen") | {methods.WALK: effpath.Cumulative()}
    ).items():
        with warnings.catch_warnings(action="ignore"):
            paths = effpath.extract(model, data, select=select, **question)
        counted = effpath.ClassPaths.from_paths(paths, groups, units=["channel"])
        indices[name] = counted.jaccard(unit="channel")[tuple(pairs.T)]
    (like,) = effpath.extract(model, effpath.load_data(reviews[0], model), select=effpath.Relevance())
    drawn = [methods.random_neurons(like, 200 * GROUP, random) for _ in labels]
    sets = [set(zip(table.layer, table.unit)) for table in drawn]
    indices[methods.RANDOM] = np.array([len(sets[a] & sets[b]) / len(sets[a] | sets[b]) for a, b in pairs])
    return {
        name: {
            "within a class": f"{each[same].mean():.2f}",
            "between classes": f"{each[~same].mean():.2f}",
            "difference": f"{each[same].mean() - each[~same].mean():.2f}",
        }
        for name, each in indices.items()
    }


def main() -> None:
    options = methods.parser(__doc__, 120).parse_args()
    model, split = effpath.load_model(MODEL), "chosen" if options.choose else "reported"
    results = Results(options.out, "relevance_reviews" + "_choice" * options.choose)
    results.table(
        f"{options.samples} mixed reviews, ± the standard error", maps(model, split, options.samples)
    )
    results.table(f"Jaccard indices of the channels of groups of {GROUP} reviews", class_paths(model, split))


if __name__ == "__main__":
    main()
