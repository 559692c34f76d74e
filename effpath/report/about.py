"""What a report is of, and what it leaves out, in words."""

from __future__ import annotations

import numpy as np

from effpath import __version__
from effpath.core.selection import Cumulative
from effpath.paths.compatibility import mismatches
from effpath.paths.layers import UNITS
from effpath.report.findings import Findings
from effpath.report.sample_measures import has_path
from effpath.report.wording import counted


def facts(findings: Findings) -> dict[str, str]:
    """The model, the data and the settings."""
    origin, classes = findings.origin, findings.classes
    select = origin.select
    settings = [f"θ = {select.theta:g}, cumulative" if isinstance(select, Cumulative) else str(select)]
    settings += [f"{name} {value}" for name in ("direction", "start") if (value := getattr(origin, name))]
    counts = classes is not None and (
        f"{classes.samples.sum():,} of {counted(classes.seen.sum(), 'sample')} counted, in "
        f"{counted(len(findings.populated), 'class')}"
    )
    found = {
        "Model": f"{origin.model}, {counted(len(findings.layers), 'weighted layer')} on the path, "
        f"weights {origin.fingerprint[:12]}",
        "Data": findings.content.data,
        "Method": findings.content.method,
        "Question": (origin.question.removeprefix(", ") or "the predicted logit").capitalize(),
        "Selection": "; ".join(settings),
        "Class paths": counts,
        "Samples": "; ".join(_set_facts(findings, side) for side in range(len(findings.sets))),
        "Detector": findings.detector
        and repr(findings.detector).removeprefix("<Detector: ").removesuffix(">"),
        "Made with": f"effpath {__version__}",
    }
    return {name: fact for name, fact in found.items() if fact}


def _set_facts(findings: Findings, side: int) -> str:
    name, paths = findings.sets[side].name, findings.sets[side].paths
    fact = f"{name}: {len(paths):,}" if len(findings.sets) > 1 else f"{len(paths):,}"
    if (labelled := paths.labels >= 0).any() and paths.batches[0].origin.task not in (
        "regression",
        "multi-label",
    ):
        fact += f", {np.mean((paths.predicted == paths.labels)[labelled]):.1%} predicted as labelled"
    origins = [batch.origin for batch in paths.batches]
    differences = {each for origin in origins for each in mismatches(origin, findings.origin)}
    if differences and findings.classes is not None:
        fact += f" (they differ from the class paths in {' and '.join(sorted(differences))})"
    return fact


def left_out(findings: Findings) -> list[str]:
    """What neither the page nor its tables hold."""
    measures = [] if findings.classes is None else [*_of_classes(findings), *_of_samples(findings)]
    return [*findings.content.notes, *measures]


def _of_classes(findings: Findings) -> list[str]:
    notes, header, shown = [], findings.header, len(findings.groups)
    if empty := len(header.samples) - len(findings.populated):
        notes.append(f"{empty:,} of the {counted(len(header.samples), 'class')}, which have no path.")
        if failed := [
            findings.name(key) for key, seen in header.seen.items() if seen and not header.samples[key]
        ]:
            more = f" and {len(failed) - 5:,} more" if len(failed) > 5 else ""
            notes[-1] += (
                f" There were samples of {'; '.join(failed[:5])}{more}, but none was predicted correctly."
            )
    if shown < len(findings.populated):
        notes.append(f"The class measures, except for the {shown:,} classes with the most samples.")
    if len(findings.by_layer) < shown:
        notes.append(
            f"The matrices of single layers, except for the {len(findings.by_layer):,} classes with the most "
            f"samples. The matrix of all layers together, and specialisation, cover all {shown:,}."
        )
    if shown == 1:
        notes.append("The class-to-class matrix and specialisation, as only one class has a path.")
    if missing := [f"{unit}s" for unit in UNITS if unit not in findings.units]:
        notes.append(f"Measures of {' and '.join(missing)}, which these class paths do not keep.")
    return notes


def _of_samples(findings: Findings) -> list[str]:
    if not findings.sets:
        return ["Everything about single samples, as no sample paths were given."]
    notes = []
    if missing := [f"{unit}s" for unit in findings.units if unit not in findings.sample_units]:
        notes.append(
            f"The samples' similarity in {' and '.join(missing)}, as their inputs have another shape."
        )
    for each in findings.sets:
        whose = f" of {each.name}" if len(findings.sets) > 1 else ""
        if lost := int((~has_path(findings.classes, each.paths.targets)).sum()):
            notes.append(
                f"The similarity to the predicted class for {counted(lost, 'sample')}{whose}, as that class "
                "has no path." + " ROC curves count them as the most suspicious." * (len(findings.sets) > 1)
            )
        if each.runner_up is None:
            notes.append(f"The rank-2 paths{whose}, which were not given.")
    return notes
