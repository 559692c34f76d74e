from pathlib import Path
from typing import Any

import click

from effpath.cli import options
from effpath.cli.command import command
from effpath.core.messages import InputError


@command()
@options.data("The samples: {}; or a recording with gradients.")
@options.out("The HDF5 file to write.")
@click.option("--by-class", is_flag=True, help="Keep only the mean circuit of each class.")
@options.target
@options.against
@options.positions
@options.stand_ins
@click.option("--zero", is_flag=True, help="Let zero stand in for units.")
@click.option(
    "--steps", type=options.COUNT, metavar="N", default=1, help="Average the gradient over N points."
)
@options.rule
@click.option(
    "--layer",
    "layers",
    metavar="NAME",
    multiple=True,
    help="Take the units of this layer or pattern. Repeatable.",
)
@click.option(
    "--edges",
    metavar="N|all|none",
    callback=options.all_none_or_count,
    help="Keep the edges among the N strongest nodes.  [default: 40; none with --layer or a recording]",
)
@click.option(
    "--faithfulness",
    "checked",
    type=options.COUNT,
    metavar="N",
    help="Really replace the strongest units of N samples, and print what happens.",
)
@options.model_and_data
def circuit(
    data: Path,
    out: Path,
    if_exists: Any,
    by_class: bool,
    reference: Path | None,
    baseline: Path | None,
    zero: bool,
    steps: int,
    rule: str | None,
    layers: tuple[str, ...],
    edges: bool | int | None,
    checked: int | None,
    **given: Any,
) -> dict[str, Any]:
    """Estimate the effect of each channel and head on each prediction.

    An effect is what the score would lose, to first order, if a stand-in took the unit's place. The score is
    the class against the rest, unless --against says otherwise.

    \b
    Examples:
      effpath circuit --model timm:resnet18 --data photos --by-class \\
        --out circuits.h5
      effpath circuit --model hf:gpt2 --data prompts.csv --baseline others.csv \\
        --steps 5 --edges all --out circuits.h5
    """
    from effpath.analysis.summaries import circuit_figures, faithfulness_rows
    from effpath.cli.job import Job
    from effpath.sources.data import Data

    if sum(map(bool, (reference, baseline, zero))) > 1:
        raise InputError("--reference, --baseline and --zero each say what stands in for a unit. Give one.")
    job, settings = (
        Job(**given),
        dict[str, Any](steps=steps, rule=rule or "gradient", layers=list(layers) or None),
    )
    samples: Any = job.data(data) if checked or baseline else job.open(data)
    means = None if zero or baseline else job.open(reference, labelled=False) if reference else samples
    explainer = job.explainer(samples, usual="rest", reference=means, baseline=job.stand_ins(baseline))
    explainer = explainer.with_means(settings["layers"])
    if edges is None:
        edges = options.USUAL_NODES if isinstance(samples, Data) and not layers else False
    found = (explainer.class_circuits if by_class else explainer.circuits)(samples, edges=edges, **settings)
    found.save(out, if_exists=if_exists)
    figures = circuit_figures(found) | {"file": out}
    if checked:
        figures["predictions_changed"] = faithfulness_rows(
            explainer.faithfulness(samples, checked, **settings)
        )
    return figures
