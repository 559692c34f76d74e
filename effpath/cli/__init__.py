"""The ``effpath`` command. Commands import the library only when they run, so that help needs no torch."""

import atexit
import functools
import gc
import io
import re
import sys
import traceback
import warnings
from typing import Any

import click

from effpath import __version__
from effpath.cli.commands import COMMANDS
from effpath.core.errors import EffpathError
from effpath.core.messages import note

_OBJECTS_PER_COLLECTION = 20_000
# The library's errors name its keywords. A user of the commands knows them as options.
_AS_OPTIONS: dict[str, Any] = {
    r'if_exists="replace"': "--force",
    r'\blevel="(\w+)"': r"--level \1",
    r"\bmax_edges=": "--max-edges",
    r"\bthreshold=(?!\d)": "--threshold",
    r"\bunits?=": "--unit",
    r"\bagainst=None\b": "--against none",
    r"""\b(against|task|target)=(?:["']([\w-]+)["'])?""": lambda found: (
        f"--{found[1]} {found[2] or ''}".strip()
    ),
    r", or direction=\+1 to ask what raised the logit": "",
    r"\btheta= and select=": "--theta, --select and their like",
    r"\bselect=(effpath\.)?Relevance\(\)": "--select relevance",
    r"direction=-1 for the other side, or theta=1": "--theta 1",
    r"\bExtract with rank=1\b": "Extract with --rank 1",
    r"\brank=\(1, 2\)\.": "--rank 1 --rank 2.",
    r"\bpositions=": "--position",
    r"""\blabel_map=\{(['"])(.*?)\1: (['"])(.*?)\3\}""": r"--label-map '\2=\4'",
    r"(?<![\w(])(weights|class_names|preprocess|resize|mean|std|device|dtype|inputs|labels|label_map|batch_size"
    r"|samples|baseline|reference|other)="
    r'(?:"(\w+)"|(\d+)|(?!\w))': lambda found: (
        f"--{found[1].replace('_', '-')} {found[2] or found[3] or ''}".strip()
    ),
    r"\brank=(?![\d(])": "--rank",
}


def _in_options(message: str) -> str:
    for keyword, option in _AS_OPTIONS.items():
        message = re.sub(keyword, option, message)
    return message


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def main(self, *args: Any, **options: Any) -> Any:
        for stream in (sys.stdout, sys.stderr):  # a console that is not UTF-8 shows what it lacks as escapes
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(errors="backslashreplace")
        # Full collections walk all the objects that torch and transformers import, and once more at exit.
        usual = gc.get_threshold()
        gc.set_threshold(_OBJECTS_PER_COLLECTION)
        atexit.register(gc.freeze)
        try:
            return super().main(*args, **options)
        finally:
            gc.set_threshold(*usual)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with warnings.catch_warnings():
                say_once = functools.cache(lambda text: note(f"Warning: {_in_options(text)}"))
                warnings.showwarning = lambda message, *_, **__: say_once(str(message))
                return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (EffpathError, ValueError, OSError, MemoryError) as error:
            if ctx.params["debug"]:
                raise RuntimeError("The command failed for the reason above.") from error
            traceback.clear_frames(error.__traceback__)  # ends progress bars, so the cause has its own line
            # An error from a DataLoader's worker comes with that worker's traceback before it.
            message = str(error).rpartition("InputError: ")[2] or type(error).__name__
            remarks = getattr(error, "__notes__", [])
            raise click.ClickException(
                _in_options(" ".join([message, *remarks]).replace("\n", " "))
            ) from error


@click.group(cls=_Commands, commands=COMMANDS, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="effpath")
@click.option("--debug", is_flag=True, help="Show the traceback of an error.")
def main(debug: bool) -> None:
    """Find the neurons and synapses of a PyTorch model that carry its predictions.

    \b
    Examples:
      effpath demo
      effpath explain --model timm:resnet18 bee.jpg --out why.html
      effpath report --model timm:resnet18 --data photos --out report.html
    """
