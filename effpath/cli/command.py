"""What every command shares: its files are checked against each other first, and its figures are printed last."""

import copy
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import click

from effpath.cli.figures import show
from effpath.cli.options import NEW_FILE
from effpath.core.messages import warn

#: From ``--out`` and a command's other options, the files and folders that it writes beside that one.
Beside = Callable[[Path, Mapping[str, Any]], list[Path]]

_OF_A_MODEL = (".safetensors", ".bin", ".json", ".txt", ".model", ".jinja")


class Command(click.Command):
    """Its callback returns the figures. One that writes files gets ``if_exists``, from ``--force``.

    The files of the parameter ``absorbed`` go into the output whole, so that it may take the place of one.
    """

    def __init__(
        self, *args: Any, beside: Beside | None = None, absorbed: str | None = None, **options: Any
    ) -> None:
        super().__init__(*args, **options)
        self._beside, self._absorbed = beside, absorbed
        self._outputs = [
            each for each in self.params if isinstance(each.type, click.Path) and not each.type.exists
        ]
        if self._outputs:
            self.params.append(click.Option(["--force"], is_flag=True, help="Replace files that exist."))
        self.params.append(click.Option(["--json"], is_flag=True, help="Print the figures as JSON."))

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """A later setting overrides an earlier one. Of two files or classes, both may have been meant."""
        listing = [copy.copy(each) for each in self.params]
        single = [e for e in listing if isinstance(e, click.Option) and not (e.multiple or e.is_flag)]
        for option in single:
            option.multiple = True
        given = click.Command(self.name, params=listing).make_parser(ctx).parse_args(list(args))[0]
        for option in single:
            if len(set(values := given.get(str(option.name), ()))) > 1:
                problem = f"{option.opts[-1]} takes one value, and is given {len(values)} times."
                if isinstance(option.type, click.Path) or option.metavar == "CLASS":
                    raise click.UsageError(problem, ctx)
                warn(f"{problem} The last counts.")
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> None:
        as_json = ctx.params.pop("json")
        if self._outputs:
            ctx.params["if_exists"] = "replace" if ctx.params.pop("force") else "error"
            self._check_files(ctx.params)
        figures = super().invoke(ctx)
        if self.name != "profile" or os.environ.get("RANK", "0") == "0":  # under torchrun, one process speaks
            show(figures, as_json)

    def _check_files(self, given: Mapping[str, Any]) -> None:
        """Refuse, even with ``--force``, an output that is an input or another output."""
        from effpath.store.files import checked_destination

        written = [(each.opts[-1], given[str(each.name)]) for each in self._outputs if given[str(each.name)]]
        if self._beside and given["out"]:
            written += [("--out", file) for file in self._beside(given["out"], given)]
        inputs = list(self._inputs(given)) if written else []
        for place, (option, file) in enumerate(written):
            for other, source in inputs:
                if _replaces(file, source, other):
                    raise ValueError(
                        f"{option} would write over {file if source.is_dir() else source}, which {other} reads. "
                        "Choose another name."
                    )
            for other, earlier in written[:place]:
                if _same(file, earlier):
                    raise ValueError(f"{other} and {option} would both write {file}. Give each its own name.")
        for file in (given[str(each.name)] for each in self._outputs if each.type is NEW_FILE):
            if file and not Path(f"{file}.parts").exists():  # with parts, the library decides what can resume
                checked_destination(file, given["if_exists"])

    def _inputs(self, given: Mapping[str, Any]) -> Iterator[tuple[str, Path]]:
        """Each file or folder that is read and must be kept, with the option that names it."""
        from effpath.sources.data.arrays import labels_beside

        for each in self.params:
            value, option = given.get(str(each.name)), each.opts[-1]
            option = option if option.startswith("-") else option.upper()
            if value is None or each in self._outputs or each.name == self._absorbed:
                continue
            if isinstance(each.type, click.Path):
                for file in value if isinstance(value, tuple) else [value]:
                    yield option, file
                    yield option, labels_beside(file)
            elif each.name in ("model", "preprocess"):
                where, _, name = value.rpartition(":")
                module = where if where.lower().endswith(".py") else where.replace(".", "/") + ".py"
                yield option, Path(name if where == "hf" else module)
            elif each.name in ("labels", "split", "sample", "baseline") and isinstance(value, str):
                yield option, Path(value)


def _same(first: Path, second: Path) -> bool:
    if first.exists() and second.exists():  # through links, and on a disk that ignores letter case
        return first.samefile(second)
    return first.resolve() == second.resolve()


def _replaces(written: Path, source: Path, option: str) -> bool:
    """Whether writing a file, or filling a folder, would lose ``source`` or a file that is read from it."""
    if not (os.path.exists(written) and os.path.exists(source)):
        return False
    if _same(written, source) or any(_same(written, folder) for folder in source.resolve().parents):
        return True
    if not any(_same(source, folder) for folder in written.resolve().parents):
        return False
    from effpath.sources.data.images import SUFFIXES

    return written.suffix.lower() in (_OF_A_MODEL if option == "--model" else SUFFIXES)


def command(**options: Any) -> Callable[[Callable[..., Mapping[str, Any]]], Command]:
    return click.command(cls=Command, **options)
