"""What does a path cost, as a multiple of the plain forward pass?

    python -m experiments.benchmark --photos FOLDER

Each workload runs in a process of its own. There the `no_grad` forward pass and `extract`, its forward pass
included, take turns on the same batch and threads. "First call" is `extract` on a shape that the model has not had,
which is traced. The baseline is the same walk with the sort-based back end.
"""

import argparse
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

import effpath
from effpath import kernels
from effpath.capture import known_passes
from effpath.capture.tape import Tape
from effpath.core import fingerprints
from effpath.extraction import live
from effpath.walk import collect, rules
from effpath.walk.plan import Plan
from experiments import fashion, measuring, photos
from experiments.tables import Results

TOKENS = {"openai-community/gpt2": 16, "HuggingFaceTB/SmolLM2-135M-Instruct": 12}
WORKLOADS: dict[str, tuple[str, int, dict[str, Any]]] = {
    "ResNet-18": ("resnet18.a1_in1k", 8, {}),
    "ResNet-50": ("resnet50.a1_in1k", 8, {}),
    "ResNet-18, θ = 0.9": ("resnet18.a1_in1k", 8, {"theta": 0.9}),
    "ResNet-50, last 3": ("resnet50.a1_in1k", 8, {"select": effpath.LastLayers(3)}),
    "LeNet": ("lenet", 1000, {}),
    "ViT-B/16": ("google/vit-base-patch16-224", 4, {}),
    "GPT-2": ("openai-community/gpt2", 16, {"scores": lambda out: out.logits[:, -1], "direction": 1}),
    "SmolLM2, one prompt": ("HuggingFaceTB/SmolLM2-135M-Instruct", 1, {"task": "next-token"}),
}
SENTENCE = (
    "When the teacher and the doctor went to the store, the doctor gave a drink to the teacher, who thanked her "
    "for it and went home to read a book."
)
PHASES = {
    "fingerprint": (fingerprints, "model_fingerprint"),
    "forward pass, checked": (Tape, "play"),
    "forward pass, traced": (live, "traced"),
    "check for NaN": (Plan, "read_data"),
    "selection": (rules.Critical, "select"),
    "per-sample arrays": (collect.Collector, "_by_sample"),
}


def prepare(name: str, batch: int, arguments: argparse.Namespace) -> tuple[nn.Module, Tensor]:
    if name == "lenet":
        return fashion.lenet(), fashion.load("test", arguments.fashion)[0][:batch]
    if name in TOKENS:
        from transformers import AutoModelForCausalLM, AutoTokenizer

        tokens = AutoTokenizer.from_pretrained(name)(SENTENCE, return_tensors="pt")["input_ids"][0]
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        return model.eval(), tokens.unfold(0, TOKENS[name], 1)[:batch]
    images = photos.load(
        arguments.photos, 224, stride=max(1, len(list(arguments.photos.glob("*/*"))) // batch)
    )[0][:batch]
    if "/" in name:
        from transformers import AutoModelForImageClassification

        return AutoModelForImageClassification.from_pretrained(name).eval(), images * 2 - 1
    return photos.timm.create_model(name, pretrained=True).eval(), photos.Normalize()(images)


def phases(job: Callable[[], Any]) -> dict[str, str]:
    spent = Counter(dict.fromkeys(PHASES, 0.0))

    def timed(phase: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any) -> Any:
            result = []
            spent[phase] += measuring.seconds(lambda: result.append(function(*args)))
            return result[0]

        return wrapper

    with ExitStack() as stack:
        for phase, (owner, name) in PHASES.items():
            stack.enter_context(mock.patch.object(owner, name, timed(phase, getattr(owner, name))))
        total = sum(measuring.seconds(job) for _ in range(3))
    spent["rest of the walk"] = total - spent.total()
    return {phase: f"{time / total:.0%}" for phase, time in spent.items()}


def measure(workload: str, arguments: argparse.Namespace) -> list[dict[str, str]]:
    name, batch, options = WORKLOADS[workload]
    if arguments.batch and name != "lenet" and name not in TOKENS:
        batch = arguments.batch
    model, x = (each.to(arguments.device) for each in prepare(name, batch, arguments))
    extract = partial(effpath.extract, model, x, **options)

    def forward() -> None:
        with torch.no_grad():
            model(x)
        torch.get_device_module(arguments.device).synchronize()

    def first_call() -> None:
        with mock.patch.dict(known_passes._entries, clear=True):
            extract()

    def sort_based() -> None:
        with kernels.using(kernels.portable):
            extract()

    memory = [measuring.peak_megabytes(job) for job in (forward, extract)]
    paths = extract()  # the second pass of this shape, which makes its tape
    classes = effpath.ClassPaths.from_paths(paths)
    time = measuring.interleaved({"forward": forward, "extract": extract}, arguments.rounds)
    first = measuring.interleaved({"forward": forward, "extract": first_call}, max(1, arguments.rounds // 2))
    jobs = {
        "extract": extract,
        "ranks 1 and 2": partial(extract, rank=(1, 2)),
        "against the rest": partial(extract, against="rest"),
        "counting": partial(effpath.ClassPaths.from_paths, paths),
        "scoring": partial(classes.similarity, paths),
    }
    more = measuring.interleaved(jobs, max(1, arguments.rounds // 2))
    cost = {
        "batch": str(batch),
        "synapses per sample": f"{sum(path.size() for path in paths) // batch:,}",
        "forward": f"{time['forward'] * 1000:,.0f} ms",
        "extract": f"{time['extract'] / time['forward']:.2f}×",
        "first call": f"{first['extract'] / first['forward']:.2f}×",
        "sort-based": f"{measuring.seconds(sort_based) / time['forward']:.1f}×" if arguments.baseline else "",
        "peak MB, forward / extract": f"{memory[0]:,.0f} / {memory[1]:,.0f}",
    }
    return [cost, {job: f"{more[job] / more['extract']:.2f}" for job in list(jobs)[1:]}, phases(extract)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, help="an image folder; without it, only LeNet runs by default")
    parser.add_argument("--fashion", type=Path, default=fashion.FOLDER)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS)
    parser.add_argument("--batch", type=int, help="photos in a batch, in place of each workload's own number")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--baseline", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--out", type=Path, default=Path("experiments/out"))
    arguments = parser.parse_args()
    names = arguments.only or (list(WORKLOADS) if arguments.photos else ["LeNet"])
    rows = {name: measuring.in_fresh_process(measure, name, arguments) for name in names}
    results = Results(arguments.out, "benchmark")
    titles = (
        f"Over the forward pass ({measuring.machine(arguments.device)})",
        "Over extract",
        "Where extract's time goes",
    )
    for i, title in enumerate(titles):
        results.table(title, {name: tables[i] for name, tables in rows.items()})


if __name__ == "__main__":
    main()
