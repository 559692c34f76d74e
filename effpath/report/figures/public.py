"""``report_figures``: the report's main plots, for a paper or a notebook."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import plotly.graph_objects as go

from effpath.analysis.detection.detector import Detector
from effpath.core.errors import unknown_layer
from effpath.paths.class_path import check_kept
from effpath.paths.classes import ClassPaths
from effpath.paths.layers import Unit, checked_unit
from effpath.report.content import Content, PathsOrFile, opened
from effpath.report.figures import depth, sets
from effpath.report.figures.matrix import Clustering, class_matrix
from effpath.report.figures.path import path_graph
from effpath.report.figures.style import Figure
from effpath.report.findings import Findings
from effpath.report.routes import routes
from effpath.report.sample_measures import MEASURES
from effpath.store.files import FilePath


def report_figures(
    classes: ClassPaths | FilePath,
    *,
    paths: PathsOrFile = None,
    runner_up: PathsOrFile = None,
    other: PathsOrFile = None,
    other_runner_up: PathsOrFile = None,
    set_names: Sequence[str] = ("clean", "other"),
    detector: Detector | FilePath | None = None,
    unit: Unit | None = None,
    layer: str | None = None,
    measure: Literal["overlap", "likelihood"] = "overlap",
    sample: int = 0,
) -> dict[str, go.Figure]:
    """The main plots of ``write_report`` as plotly figures, by name. It takes the same inputs.

    There are always ``"class_matrix"``, ``"density"``, ``"specialisation"`` and ``"saturation"``. ``paths``
    adds ``"similarity"`` and ``"path"``, ``runner_up`` adds ``"runner_up_similarity"`` and
    ``"runner_up_path"``, ``other`` adds ``"roc"`` and ``"layer_auc"``, and ``detector`` adds ``"suspicion"``.

    Args:
        unit: What is compared. By default the finest unit that the inputs allow.
        layer: The weighted layer of the class matrix. By default all of them together.
        measure: What the similarity plots show.
        sample: The position in ``paths`` of the sample whose path is drawn.
    """
    if measure not in MEASURES:
        raise ValueError(f'measure must be "overlap" or "likelihood", not {measure!r}.')
    if classes is None:
        raise TypeError("classes must be the ClassPaths from effpath.profile, or the name of its file.")
    with opened(Content(classes, paths, runner_up, other, other_runner_up, set_names, detector)) as content:
        findings = Findings(content)
        unit = unit or (findings.sample_units or findings.units)[0]
        check_kept(checked_unit(unit), findings.units)
        figures = _of_classes(findings, unit, layer) | _of_samples(findings, unit, measure, sample)
    return {name: go.Figure(each) for name, each in figures.items()}


def _of_classes(findings: Findings, unit: Unit, layer: str | None) -> dict[str, Figure]:
    if layer is not None and layer not in findings.layers:
        raise unknown_layer(layer, findings.layers)
    measures = findings.of_classes(unit)
    matrix = (
        measures.jaccard if layer is None else ClassPaths(findings.counts).jaccard(unit=unit, layer=layer)
    )
    return {
        "class_matrix": class_matrix(matrix, findings.names, Clustering(measures.jaccard), unit),
        "density": depth.density(measures, findings.layers),
        "specialisation": depth.specialisation(measures, findings.layers),
        "saturation": depth.saturation(measures, findings.names),
    }


def _of_samples(
    findings: Findings, unit: Unit, measure: Literal["overlap", "likelihood"], sample: int
) -> dict[str, Figure]:
    if not findings.sets:
        return {}
    figures, names = {}, [each.name for each in findings.sets]
    paths = [each[sample] for each in findings.sets[0].ranks.values()]
    graphs = [] if paths[0].layer_table.by_relevance else routes(paths, findings.classes)
    for rank, path in enumerate(paths, 1):
        prefix = "" if rank == 1 else "runner_up_"
        figures[f"{prefix}similarity"] = sets.similarity(findings, rank, unit, measure)
        if graphs:
            figures[f"{prefix}path"] = path_graph(graphs[rank - 1], findings.name(path.target))
    if len(names) == 2:
        figures["layer_auc"] = sets.layer_aucs(findings, 1, unit, measure)
        figures["roc"] = sets.roc_curves(findings.rocs, names)
    if findings.detector is not None:
        figures["suspicion"] = sets.suspicion(findings.suspicion, names, findings.detector.threshold)
    return figures
