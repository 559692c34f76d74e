"""``show``: the story of one path or circuit, in a notebook."""

from __future__ import annotations

from dataclasses import dataclass

from markupsafe import escape

from effpath.analysis.describing.descriptions import Descriptions
from effpath.core.errors import MismatchError
from effpath.effects.circuit import Circuit
from effpath.paths.classes import ClassPaths
from effpath.paths.sample import SamplePath
from effpath.report.content import Content, check_one_story, check_opposite
from effpath.report.graphs import SIZES
from effpath.report.positions import Positions
from effpath.report.relevance_stories import Measured, relevance_story
from effpath.report.rendering import template
from effpath.report.stories import circuit_story, path_story
from effpath.report.units import ShownUnits
from effpath.report.wording import shown_names
from effpath.store.files import Drafts, FilePath, IfExists

_NEURONS = 30


@dataclass(frozen=True, repr=False)
class View:
    """What ``show`` gives. A notebook displays it. It has no script, and loads nothing."""

    title: str
    html: str

    def _repr_html_(self) -> str:
        return self.html

    def save(self, file: FilePath, *, if_exists: IfExists = "error") -> None:
        """Write it as a web page."""
        head = f'<!doctype html>\n<meta charset="utf-8">\n<title>{escape(self.title)}</title>\n'
        with Drafts(if_exists) as drafts:
            drafts.text(file).write(head + self.html)

    def __repr__(self) -> str:
        return f"<View: {self.title} Display it in a notebook, or call .save('view.html')>"


def show(
    found: SamplePath | Circuit,
    *,
    classes: ClassPaths | None = None,
    circuit: Circuit | None = None,
    opposite: SamplePath | None = None,
    descriptions: Descriptions | None = None,
    units: int | None = None,
) -> View:
    """A path's or circuit's map, decisive units and graph, as a report tells them.

    Args:
        found: One sample's path, best annotated with its thumbnail or tokens, or a circuit.
        classes: Class paths, for each unit's strongest examples.
        circuit: With a path, the circuit of the same sample. Its effects then choose the units.
        opposite: With a path, that of the same score with ``direction=-1``, for the map's other side.
        descriptions: From ``describe``, for what the units respond to and promote.
        units: How many units the graph has. The default is 10, and 30 for a relevance path.
    """
    if not isinstance(found, SamplePath | Circuit):
        raise TypeError(
            f"show takes one sample's path or one circuit, as in paths[0], not {type(found).__name__}."
        )
    if units is not None and not (isinstance(units, int) and 1 <= units <= 200):
        raise ValueError(f"units is the size of the graph, from 1 to 200, not {units!r}.")
    _check_together(found, classes, circuit, opposite)
    own_names = found.settings.class_names if isinstance(found, Circuit) else found.batch.origin.class_names
    names = shown_names(
        (classes and classes.header.origin.class_names) or own_names or (), found.origins[0].task
    )
    known = ShownUnits(
        [] if isinstance(found, Circuit) else [found.layer_table],
        [each for each in (found, circuit) if isinstance(each, Circuit)],
        Content(classes, descriptions=descriptions),
        dict(enumerate(names)).get,
    )
    if isinstance(found, Circuit):
        story = circuit_story(found, known, (units or SIZES[0],))
    elif found.layer_table.by_relevance:
        story = relevance_story(Measured(found, Positions(found), units or _NEURONS, circuit, {}), known)
    else:
        story = path_story(found, known, circuit, opposite, sizes=(units or SIZES[0],))
    return View(story.question.title, template("notebook.html").render(story=story, units=known))


def _check_together(found: SamplePath | Circuit, classes: object, circuit: object, opposite: object) -> None:
    for name, given, kind in (
        ("classes", classes, ClassPaths),
        ("circuit", circuit, Circuit),
        ("opposite", opposite, SamplePath),
    ):
        if given is not None and not isinstance(given, kind):
            raise TypeError(f"{name} must be one {kind.__name__}, not {type(given).__name__}.")
        if isinstance(given, Circuit | SamplePath):
            refusal = f"{name} must go with a path of the same sample and the same question"
            if isinstance(found, Circuit):
                raise MismatchError(f"{refusal}.")
            check_one_story(found, given, refusal)
    weights = found.settings.fingerprint if isinstance(found, Circuit) else found.batch.origin.fingerprint
    counted = classes.header.origin.fingerprint if isinstance(classes, ClassPaths) else weights
    if counted != weights and not counted.startswith("mixed"):
        raise MismatchError(
            "classes come from other model weights, so their examples are those of other units."
        )
    if isinstance(found, SamplePath) and isinstance(opposite, SamplePath):
        check_opposite(found, opposite)
