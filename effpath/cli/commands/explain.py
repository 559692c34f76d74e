from pathlib import Path
from typing import Any

import click

from effpath.cli import options
from effpath.cli.command import command


@command(
    beside=lambda given: [given["out"].with_name(f"{given['out'].stem}_numbers")] if given["out"] else []
)
@click.argument("sample")
@options.out("The HTML file to write.  [default: only print the result]", required=False)
@options.target
@options.positions
@click.option("--baseline", metavar="SAMPLE", help="A picture or text like SAMPLE, whose values stand in.")
@options.reference("Samples whose means stand in for units.")
@options.method
@options.model
def explain(
    sample: str, out: Path | None, if_exists: Any, baseline: str | None, reference: Path | None, **given: Any
) -> dict[str, Any]:
    """Say why the model answers as it does for one SAMPLE: a picture's file, or a text.

    \b
    Examples:
      effpath explain --model timm:resnet18 bee.jpg --against ant --out why.html
      effpath explain --model hf:gpt2 "The capital of France is" \\
        --against " Rome" --out why.html
    """
    import effpath
    from effpath.analysis.summaries import path_rows
    from effpath.cli.job import Job
    from effpath.report.write import checked_destinations

    if out:
        checked_destinations(out, if_exists)
    job = Job(**given)
    found = effpath.explain(job.model, sample, baseline=baseline, reference=reference, **job.asked)
    if out:
        found.save(out, if_exists=if_exists)
    return {"method": found.method, "verdict": found.verdict, "page": out, "paths": path_rows(found.paths)}
