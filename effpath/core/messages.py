"""What the commands say beside their results. All of it goes to standard error."""

from collections.abc import Iterable

import click
from tqdm import tqdm


class InputError(click.ClickException):
    """A user's mistake: one line with the cause and the remedy, and a non-zero exit."""

    def __init__(self, message: str) -> None:
        super().__init__(" ".join(message.split()))


def note(message: str) -> None:
    with tqdm.external_write_mode():
        click.echo(message, err=True)


def warn(message: str) -> None:
    note(f"Warning: {message}")


def some(items: Iterable[object], most: int = 5) -> str:
    """The first few items, and how many more there are."""
    shown = [repr(item) for item in items]
    more = f" and {len(shown) - most} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + more


def cause(error: BaseException) -> str:
    """Another library's exception, cut to its type and first line."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0].rstrip('.')}" if lines else type(error).__name__
