"""What relevance paths and circuits cost, over a plain forward and backward pass with frozen weights.

    python -m experiments.benchmark_relevance [--device cuda]

Jobs take turns within one run. "First call" is the first with an input's shape, which is traced.
"""

import argparse
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

import effpath
from effpath.capture import known_passes
from experiments import measuring
from experiments.tables import Results

LANGUAGE, VISION = "hf:HuggingFaceTB/SmolLM2-135M-Instruct", "hf:google/vit-base-patch16-224"
PROMPT = "When Mary and John went to the store, John gave a"
QUESTION = {"target": 309, "against": 310}


def plain_pass(model: Any, x: torch.Tensor) -> None:
    module = model.module
    if x.is_floating_point():
        logits = module(start := x.clone().requires_grad_()).logits
    else:
        logits = module(inputs_embeds=(start := module.get_input_embeddings()(x).requires_grad_())).logits[
            :, -1
        ]
    torch.autograd.grad((logits[:, 309] - logits[:, 310]).sum(), start)[0].sum().item()


def relevance(model: Any, x: torch.Tensor, synapses: bool = False) -> None:
    with warnings.catch_warnings(action="ignore"):  # of zero stand-ins, which spare the run for a reference
        effpath.extract(model, x, select=effpath.Relevance(synapses=synapses), memory=8e9, **QUESTION)


def first_call(job: Callable[[], Any], model: Any) -> None:
    known = known_passes._entries.pop(model.module, None)
    job()
    if known:
        known_passes._entries[model.module] = known


def ratios(model: Any, x: torch.Tensor, jobs: dict[str, Callable[..., Any]], rounds: int) -> dict:
    timed = {name: partial(job, model, x) for name, job in jobs.items()}
    for job in timed.values():  # the second call makes the tape
        job()
    firsts = {f"first {name}": partial(first_call, job, model) for name, job in timed.items()}
    times = measuring.interleaved({"plain": partial(plain_pass, model, x)} | timed | firsts, rounds)
    return {
        name: {
            "plain pass, s": f"{times['plain']:.3f}",
            "ratio": f"{times[name] / times['plain']:.2f}",
            "first call": f"{times[f'first {name}'] / times['plain']:.2f}",
        }
        for name in jobs
    }


def frozen(name: str, device: str) -> Any:
    model = effpath.load_model(name, device=device)
    model.module.requires_grad_(False)
    return model


def peaks(job: Callable[..., None], tokens: int) -> tuple[float, float]:
    """Resident megabytes with the model loaded and used once, and at the job's peak."""
    model = frozen(LANGUAGE, "cpu")
    job(model, torch.randint(1000, (1, 4)))
    idle = measuring.peak_megabytes(lambda: None)
    return idle, measuring.peak_megabytes(partial(job, model, torch.randint(1000, (1, tokens))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=2048, help="for the peak of memory; 0 leaves that out")
    parser.add_argument("--out", type=Path, default=Path("experiments/out"))
    options = parser.parse_args()
    results, model = Results(options.out, "benchmark_relevance"), frozen(LANGUAGE, options.device)
    x = torch.tensor([model.tokenizer.encode(PROMPT)], device=options.device)
    jobs = {
        "SmolLM2, one prompt: circuits without edges": partial(effpath.circuits, edges=False, **QUESTION),
        "SmolLM2, one prompt: a relevance path": relevance,
    }
    rows = ratios(model, x, jobs, 3 * options.rounds)
    rows |= ratios(
        model, x, {"The same with all synapses": partial(relevance, synapses=True)}, options.rounds
    )
    batch = torch.stack([x[0].roll(shift) for shift in range(16)])
    rows |= ratios(model, batch, {"SmolLM2, 16 prompts: relevance paths": relevance}, options.rounds)
    pictures = torch.randn(4, 3, 224, 224, device=options.device)
    rows |= ratios(frozen(VISION, options.device), pictures, {"ViT, 4 pictures": relevance}, options.rounds)
    results.table(f"Prompts of {x.shape[1]} tokens; {measuring.machine(options.device)}", rows)
    if options.tokens:
        rows = {}
        for name, job in {"Plain pass": plain_pass, "Relevance path": relevance}.items():
            idle, peak = measuring.in_fresh_process(peaks, job, options.tokens)
            rows[name] = {"before, MB": f"{idle:.0f}", "peak, MB": f"{peak:.0f}"}
        results.table(f"SmolLM2 on {options.tokens:,} tokens", rows)


if __name__ == "__main__":
    main()
