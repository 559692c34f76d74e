from pathlib import Path
from typing import Any

import click

from effpath.cli import options
from effpath.cli.command import command


def _beside(out: Path, _: object) -> list[Path]:
    from effpath.report.write import files_of_numbers

    return files_of_numbers(out)


@command(beside=_beside)
@click.argument("sample")
@options.out("The HTML file to write.  [default: only print the result]", required=False)
@options.target
@options.positions
@click.option(
    "--chat", is_flag=True, help="Send SAMPLE as a user's message, through the model's chat template."
)
@click.option("--system", metavar="TEXT", help="A system message to go before it. Implies --chat.")
@click.option(
    "--generate",
    type=options.COUNT,
    metavar="N",
    help="Explain the answer that the model writes, up to N tokens.  [default: 1; with --chat 16]",
)
@click.option("--baseline", metavar="SAMPLE", help="A picture or text like SAMPLE, whose values stand in.")
@options.reference("Samples whose means stand in for units.")
@options.method
@options.model
def explain(
    sample: str,
    out: Path | None,
    if_exists: Any,
    chat: bool,
    system: str | None,
    generate: int | None,
    baseline: str | None,
    reference: Path | None,
    **given: Any,
) -> dict[str, Any]:
    """Say why the model answers as it does for one SAMPLE: a picture's file, or a text.

    \b
    Examples:
      effpath explain --model timm:resnet18 bee.jpg --against ant --out why.html
      effpath explain --model hf:gpt2 "The capital of France is" \\
        --against " Rome" --out why.html
      effpath explain --model hf:HuggingFaceTB/SmolLM2-135M-Instruct --chat \\
        "Who wrote Hamlet?" --out why.html
    """
    import effpath
    from effpath.analysis.summaries import path_rows
    from effpath.cli.job import Job
    from effpath.explaining.language.figures import prompt_figures
    from effpath.report.write import checked_page

    if out:
        checked_page(out, if_exists)
    job = Job(**given)

    def sent(text: str | None) -> Any:
        if text is None or not (chat or system is not None):
            return text
        messages = {"system": system, "user": text}
        return [{"role": role, "content": each} for role, each in messages.items() if each is not None]

    found = effpath.explain(
        job.model, sent(sample), generate=generate, baseline=sent(baseline), reference=reference, **job.asked
    )
    if out:
        found.save(out, if_exists=if_exists)
    figures = {"method": found.method, "verdict": found.verdict, "page": out, "paths": path_rows(found.paths)}
    return figures | prompt_figures(found.content)
