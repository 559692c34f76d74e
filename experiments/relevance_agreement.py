"""Do 100 neurons carry subject-verb agreement in a language model?

    python -m experiments.relevance_agreement

The score is " are" against " is" after a plural subject, and the reverse after a singular one. Every MLP neuron is
replaced by its mean at its position (mean ablation), and then 100 of each prompt are put back. The figure is the
share of the score's loss that they bring back.
"""

import itertools

import numpy as np
import torch

import effpath
from experiments import relevance_methods as methods
from experiments.tables import Results

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2")
SUBJECTS = {
    "reported": "doctor teacher student farmer pilot author driver worker player artist officer manager",
    "chosen": "lawyer nurse soldier writer singer friend",
}
PLACES = {"reported": "car house table window river", "chosen": "door tree bridge"}
NEURONS = 100


def prompts(model: object, split: str, count: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The prompts' tokens, with the right verb and the wrong one for each."""
    pairs = list(itertools.product(SUBJECTS[split].split(), PLACES[split].split()))
    pairs = [pairs[each] for each in np.random.default_rng(0).permutation(len(pairs))[: count // 2]]
    texts = [f"Today the {subject}{s} near the {place}" for subject, place in pairs for s in ("s", "")]
    encode = model.tokenizer.encode
    right = torch.tensor([encode(" are")[-1], encode(" is")[-1]]).repeat(len(pairs))
    return torch.tensor(list(map(encode, texts))), right, right.roll(1)


def measure(name: str, samples: int, choose: bool) -> dict[str, dict[str, str]]:
    model = effpath.load_model(f"hf:{name}")
    x, right, wrong = prompts(model, "chosen" if choose else "reported", samples)
    means, random = effpath.means(model, x, by_position=True), np.random.default_rng(0)
    question = {"target": right, "against": wrong}

    def score_with_only(tables: list) -> np.ndarray:
        logits = effpath.patch(model, x, tables, keep=True, reference=means)
        return (logits.gather(1, right[:, None]) - logits.gather(1, wrong[:, None]))[:, 0].numpy()

    found = {
        method: effpath.extract(model, x, select=select, reference=means, **question)
        for method, select in methods.selections(choose, 20 * NEURONS).items()
    }
    like = found[methods.GRADIENT]
    empty = score_with_only([path.top(0) for path in like])

    def brought_back(tables: list) -> str:
        return methods.mean_and_error((score_with_only(tables) - empty) / (like.scores - empty).mean())

    rows = {}
    for method, paths in found.items():
        tables = [path.table() for path in paths]
        rows[method] = {"largest effects": brought_back([table.head(NEURONS) for table in tables])}
        if not choose:
            rows[method]["for the right verb"] = brought_back([path.top(NEURONS) for path in paths])
            against = [table[table.effect < 0].head(NEURONS) for table in tables]
            rows[method]["for the wrong verb"] = brought_back(against)
    if not choose:
        walks = (effpath.extract(model, x[[i]], target=right[i], against=wrong[i])[0] for i in range(len(x)))
        controls = {
            methods.WALK: [methods.walk_neurons(walk, path, NEURONS) for walk, path in zip(walks, like)],
            methods.RANDOM: [methods.random_neurons(path, NEURONS, random) for path in like],
        }
        for method, tables in controls.items():
            rows[method] = dict.fromkeys(rows[methods.GRADIENT], "") | {
                "largest effects": brought_back(tables)
            }
    return rows


def main() -> None:
    parser = methods.parser(__doc__, 100)
    parser.add_argument("--models", nargs="+", default=MODELS)
    options = parser.parse_args()
    results = Results(options.out, "relevance_agreement" + "_choice" * options.choose)
    for name in options.models:
        results.table(f"{name}, ± the standard error", measure(name, options.samples, options.choose))


if __name__ == "__main__":
    main()
