"""What ``explain`` gives."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from effpath.analysis.faithfulness.verdict import judged
from effpath.paths.classes import ClassPaths
from effpath.paths.sample import SamplePaths
from effpath.report.content import Answer, Content, Steering
from effpath.report.page import Page, render
from effpath.report.write import save
from effpath.store.files import FilePath, IfExists


@dataclass(frozen=True, eq=False, repr=False)
class Explanation:
    """The paths, their verdict and their page. As a notebook cell's last line, it shows the page."""

    content: Content
    """Every result that the page shows."""
    classes: ClassPaths | None = None
    """The class paths. One sample has none."""
    labelled: bool = True
    """Without labels, each sample counted for its predicted class."""
    progress: bool = False
    find_paths: Callable[[], SamplePaths] | None = None
    """Gives ``paths``, where the page holds them only for the samples whose story it tells."""

    @cached_property
    def paths(self) -> SamplePaths:
        """Those of the samples that were scored one by one, by the method that tells their stories."""
        if self.find_paths is not None:
            return self.find_paths()
        return SamplePaths() if self.content.paths is None else self.content.paths

    @property
    def method(self) -> str | None:
        """How the paths were chosen, and what stood in for the units."""
        return self.content.method

    @property
    def verdict(self) -> str:
        """Whether the explanation beat its controls when the model was really changed."""
        return str(judged(self.content.faithfulness, self.content.deletion))

    @property
    def answers(self) -> Sequence[Answer]:
        """For each prompt of a language model, its answer's tokens with their probabilities and rows of ``paths``."""
        return self.content.answers

    @property
    def steering(self) -> Mapping[int, Steering]:
        """By row of ``paths``: the likeliest tokens before and after the top neurons were reversed."""
        return self.content.steering

    @cached_property
    def _page(self) -> Page:
        return render(self.content, progress=self.progress)

    def save(self, file: FilePath, *, if_exists: IfExists = "error") -> None:
        """Write the page: one HTML file that works offline. A page on many samples has its tables beside it."""
        save(self._page, file, if_exists)

    def _repr_html_(self) -> str:
        return self._page._repr_html_()

    def __repr__(self) -> str:
        paths = self.content.paths or SamplePaths()
        what = paths[0].explains if len(paths) == 1 else f"{len(paths):,} paths"
        return f"<Explanation: {what}. {self.verdict}>"
