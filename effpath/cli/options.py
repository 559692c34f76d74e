"""The options that several commands share."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

Decorator = Callable[[Any], Any]

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
FILE_OR_FOLDER = click.Path(exists=True, path_type=Path)
NEW_FILE = click.Path(dir_okay=False, path_type=Path)
COUNT = click.IntRange(min=1)
#: How many of a circuit's nodes get their edges, and are exported.
USUAL_NODES = 40
UNIT = click.Choice(["synapse", "weight", "neuron", "channel"])


def _together(*options: Decorator) -> Decorator:
    def decorate(command: Any) -> Any:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def _size(_: click.Context, __: click.Parameter, text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"([1-9]\d{0,3})(?:[x×]([1-9]\d{0,3}))?", text.lower())):
        raise click.BadParameter("write one side, as in 224, or height and width, as in 32x48, up to 9999.")
    return int(match[1]), int(match[2] or match[1])


def _numbers(_: click.Context, option: click.Parameter, text: str | None) -> tuple[float, ...] | None:
    if text is None:
        return None
    numbers = tuple(click.FLOAT(part) for part in re.split(r"[,\s]+", text.strip("[]() ")))
    if not all(map(math.isfinite, numbers)) or (option.name == "std" and min(numbers) <= 0):
        raise click.BadParameter("write finite numbers, as in 0.2,0.3,0.2. A deviation is above 0.")
    return numbers


def all_none_or_count(_: click.Context, __: click.Parameter, text: str | None) -> bool | int | None:
    if text is None:
        return None
    return text == "all" if text in ("all", "none") else COUNT(text)


def _pairs(_: click.Context, __: click.Parameter, texts: tuple[str, ...]) -> dict[str, str]:
    if not all("=" in text for text in texts):
        raise click.BadParameter("write LABEL=CLASS, as in ants=310.")
    pairs = {label: target for label, _, target in (text.rpartition("=") for text in texts)}
    if len(pairs) < len(set(texts)):
        raise click.BadParameter("a label has one class.")
    return pairs


def out(what: str, *, required: bool = True) -> Decorator:
    return click.option("-o", "--out", type=NEW_FILE, required=required, help=what)


def table(what: str) -> Decorator:
    return click.option("--csv", "table", type=NEW_FILE, help=what)


def data(what: str, *, required: bool = True) -> Decorator:
    kinds = "a folder of pictures; an .npz, .npy, IDX, .csv, .jsonl or CoNLL file"
    return click.option("--data", type=FILE_OR_FOLDER, required=required, help=what.format(kinds))


def reference(what: str) -> Decorator:
    return click.option("--reference", type=FILE_OR_FOLDER, help=what)


stand_ins = _together(
    reference("Samples whose means stand in for units.  [default: for circuit and report, --data]"),
    click.option("--baseline", type=FILE_OR_FOLDER, help="A pair for each sample, whose values stand in."),
)
device = click.option("--device", default="cpu", show_default=True, help="Such as cuda or cuda:1.")

#: The keywords of ``Job``.
model = _together(
    click.option(
        "--model",
        metavar="SPEC",
        help="FILE.py:FACTORY, PACKAGE.MODULE:FACTORY, torchvision:NAME, timm:NAME or hf:NAME.",
    ),
    click.option("--weights", type=FILE, help="A state dict, a checkpoint with one, or a safetensors file."),
    click.option("--class-names", type=FILE, help="The model's classes in order: one a line, or JSON."),
    click.option(
        "--task",
        type=click.Choice(["classification", "regression", "multi-label", "tokens", "next-token"]),
        help="What the outputs mean.  [default: the model's own setting, or classification]",
    ),
    click.option("--resize", metavar="H[xW]", callback=_size, help="Scale and centre-crop pictures."),
    click.option("--mean", metavar="M[,M...]", callback=_numbers, help="Subtract this from each channel."),
    click.option("--std", metavar="S[,S...]", callback=_numbers, help="Then divide by this."),
    click.option(
        "--preprocess", metavar="SPEC", help="FILE.py:FUNCTION from one sample to the model's input."
    ),
    device,
    click.option(
        "--dtype",
        type=click.Choice(["float32", "bfloat16", "float16", "float64", "auto"]),
        help="The type of the weights. With auto, a Hugging Face model keeps its checkpoint's.",
    ),
)
model_and_data = _together(
    model,
    click.option("--inputs", metavar="NAME", multiple=True, help="The input column or array. Repeatable."),
    click.option("--labels", metavar="NAME", help="The column, array or file that holds the labels."),
    click.option(
        "--label-map",
        metavar="LABEL=CLASS",
        multiple=True,
        callback=_pairs,
        help="The model's class for a label. Repeatable.",
    ),
    click.option("--limit", type=COUNT, metavar="N", help="Use N samples, drawn with a fixed seed."),
    click.option("--batch-size", type=COUNT, metavar="N", default=16, show_default=True),
    click.option(
        "--workers", type=click.IntRange(min=0), metavar="N", default=0, help="Processes that load data."
    ),
)

against = click.option(
    "--against",
    metavar="CLASS",
    help="Ask why the class and not this one, the rest or the runner-up. With none, explain its logit alone.",
)

rule = click.option(
    "--rule",
    type=click.Choice(["relp", "attnlrp", "gradient"]),
    help="The backward rule.  [default: for circuits, gradient; for relevance, by the kind of model]",
)

walk = _together(
    click.option(
        "--theta",
        type=click.FloatRange(0, 1, min_open=True),
        help="The share of each sum that its critical terms reach.  [default: 0.5]",
    ),
    click.option("--last-layers", type=COUNT, metavar="N", help="Stop after the last N weighted layers."),
)

#: More keywords of ``Job``.
method = _together(
    click.option(
        "--select",
        type=click.Choice(["walk", "relevance"]),
        help="The paper's walk, or the neurons of largest effect, which suit transformers.  "
        "[default: walk; explain and report choose]",
    ),
    walk,
    click.option("--neurons", type=COUNT, metavar="N", help="Of a relevance path.  [default: 200]"),
    rule,
    click.option(
        "--synapses",
        metavar="N|all|none",
        callback=all_none_or_count,
        help="Of a relevance path: those into its N strongest neurons.  [default: none]",
    ),
    against,
)
positions = click.option(
    "--position",
    "positions",
    type=int,
    metavar="N",
    multiple=True,
    callback=lambda _, __, given: list(given) or None,
    help="For a task on tokens, explain this one. 0 is the first and -1 the last. Repeatable.",
)
examples = click.option(
    "--examples",
    type=click.IntRange(min=0),
    metavar="N",
    default=8,
    show_default=True,
    help="Keep the N samples on which each channel or head fires most. 0 keeps none.",
)
target = click.option(
    "--target", metavar="CLASS", help="Explain this class, or with the word label each sample's own."
)

#: For the commands that compare samples' paths or circuits.
comparing = _together(
    click.option("--circuits", is_flag=True, help="Compare effects, in place of paths."),
    reference("Samples whose means stand in for units.  [default: for --circuits, the last set]"),
    target,
    click.option(
        "--class",
        "classes",
        metavar="CLASS",
        multiple=True,
        help="Only samples explained as this. Repeatable.",
    ),
    click.option("--unit", type=click.Choice(["channel", "head", "weight"]), help="What to compare."),
    click.option("--layer", "layers", metavar="NAME", multiple=True, help="Only this layer. Repeatable."),
)
