"""``explain``: from a model and some samples to the page that says why."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from effpath.core.messages import InputError
from effpath.core.selection import Relevance, Selection, chosen
from effpath.effects.reference import Reference
from effpath.explaining.explainer import USUAL, Explainer
from effpath.explaining.explanation import Explanation
from effpath.explaining.language.prompts import Prompts, one_by_one
from effpath.explaining.language.questions import PromptOptions, paired
from effpath.explaining.samples import is_stored, origin_of, read, with_any_labels
from effpath.explaining.stages import NamedSet, Plan, explained
from effpath.paths.classes import ClassPaths
from effpath.paths.sample import SamplePaths
from effpath.recording.run import Run
from effpath.report.content import Content
from effpath.sources.data import Data, load_data
from effpath.sources.models import LoadedModel, load_model
from effpath.store.files import FilePath


def explain(
    model: Any,
    data: Any = None,
    *,
    target: Any = None,
    against: Any = USUAL,
    generate: int | None = None,
    baseline: Any = None,
    reference: Any = None,
    select: Selection | None = None,
    theta: float | None = None,
    task: str | None = None,
    positions: Any = None,
    class_names: Sequence[str] | FilePath | None = None,
    other: Any = None,
    checkpoint: Any = None,
    classes: ClassPaths | FilePath | None = None,
    detector: Any = None,
    samples: int | None = None,
    brief: bool = False,
    title: str | None = None,
    classes_out: FilePath | None = None,
    progress: bool = True,
) -> Explanation:
    """Explain a model's predictions, and test the explanation. One sample gets its story, and many a report.

    Args:
        model: A module, a loaded model, or a name for ``load_model``. A recording or stored paths need none.
        data: Whatever ``load_data`` takes, a recording, or sample paths.
        target: The class to explain, by name or index; one for each sample; or ``"label"``. The default is
            the predicted class. For a language model, a text of any number of tokens.
        against: Why this class and not others: ``"rest"``, ``"runner-up"``, a class, one for each sample, or
            ``None`` for the logit alone. The default is the contrast of any stored paths, or else ``"rest"``.
        generate: Explain the answer that a language model writes, up to so many tokens. The default is one
            token, and for messages or an encoder-decoder 16.
        baseline: A paired input for each sample, on which the units' values are their stand-ins.
        reference: Samples over which each unit's mean is its stand-in. The default is ``data``, or zero for
            one sample. For up to 8 prompts of a language model, it is short texts that the model writes.
        select, theta, task, positions: As for ``extract``.
        class_names: As for ``load_model``.
        other: A second set, such as attacked inputs, to show beside the first.
        checkpoint: The same model with other weights, or its paths of ``data``, to show where the two part.
        classes: Class paths. By default they are counted from ``data``.
        detector: A fitted detector, to score the samples with.
        samples: How many of each set are scored one by one. By default, up to 5,000 and 2 GiB of paths.
        brief: Leave out circuits, tests, examples, outliers and differences.
        title: The page's heading.
        classes_out: A file to count the class paths into, which keeps memory flat. It is replaced.
        progress: Show progress bars.
    """
    if data is None and (is_stored(model) or isinstance(model, Run | SamplePaths)):
        model, data = None, model
    if data is None and (other is not None or checkpoint is not None or classes is None):
        raise TypeError(
            "explain takes a model and data; a recording or stored paths; or classes= on its own."
        )
    if baseline is not None and not (reference is None and other is None):
        raise ValueError("baseline= pairs each sample of the data, and takes no reference= or other=.")
    if samples is not None and samples < 1:
        raise ValueError(f"samples must be 1 or more, not {samples!r}.")
    classes = read(classes, "class_paths") if isinstance(classes, str | os.PathLike) else classes
    detector = read(detector, "detector") if isinstance(detector, str | os.PathLike) else detector
    if detector is not None and detector.reference is not None:
        raise InputError(
            "A report scores paths alone, and this detector has a reference. Leave it out, and score the "
            "samples with it directly, or with effpath detect."
        )
    select = select if theta is None else chosen(theta, select)
    names = [_name(data, "data"), _name(other, "other")]
    with ExitStack() as files:
        sets = [
            files.enter_context(read(each, "sample_paths", "recording")) if is_stored(each) else each
            for each in (data, other)
        ]
        stored = (classes, detector and detector.classes, *(e for e in sets if isinstance(e, SamplePaths)))
        like = next((origin_of(each) for each in stored if each is not None), None)
        loaded = None
        if model is not None:
            task = task or (like.task if like and like.task != "classification" else None)
            loaded = load_model(model, task=task, class_names=class_names)
        first = _as_data(loaded, sets[0])
        order = first.samples.source.feature_columns if isinstance(first, Data) else ()
        load_more = partial(_as_data, loaded, order=order)
        second = with_any_labels(load_more, sets[1])
        stems = tuple(Path(name).stem for name in names)
        content = Content(
            classes,
            set_names=stems if other is not None and len(set(stems)) == 2 else ("data", "other"),
            detector=detector,
            examples=not brief,
            title=title or _title(loaded),
        )
        if first is None:
            return Explanation(content, classes, progress=progress)
        pairs, means = (load_more(each, labelled=False) for each in (baseline, reference))
        plan = Plan(select, samples, brief, classes_out, checkpoint)
        question = PromptOptions(target, "rest" if against is USUAL else against, generate, positions, pairs)
        compared = any(each is not None for each in (like, other, checkpoint, classes_out))
        if not compared and isinstance(select, Relevance | None) and one_by_one(loaded, first, question):
            assert loaded is not None
            content = Prompts(loaded, first, question, means, plan).told(content, progress)
            return Explanation(content, progress=progress)
        if generate is not None:
            raise InputError(
                "generate= takes a language model and its prompts as text, and gives relevance paths. It goes "
                "with no theta=, other=, checkpoint=, classes= or detector=."
            )
        asked = partial(
            Explainer.of,
            loaded,
            like=like,
            target=target,
            against=against,
            usual="rest",
            select=select,
            task=task,
            positions=positions,
            baseline=paired(loaded, first, pairs),
            reference=means,
            progress=progress,
        )
        sides = [
            NamedSet(asked(each), each, name)
            for each, name in zip((first, second), names)
            if each is not None
        ]
        return explained(content, sides, plan)


def _as_data(model: LoadedModel | None, given: Any, **options: Any) -> Any:
    if given is None or isinstance(given, Data | Run | SamplePaths | Reference):
        return given
    if model is None:
        raise InputError("This data needs a model to run through.")
    return load_data(given, model, **options)


def _name(given: Any, usual: str) -> str:
    """That of its file or folder, if it has one."""
    path: Any = given.path if isinstance(given, Data) else given
    named = isinstance(path, str | os.PathLike) and os.path.exists(path)
    return Path(path).resolve().name if named else usual


def _title(model: LoadedModel | None) -> str | None:
    """The model's name, without the folders of a Python file."""
    if model is None or ":" not in model.name:
        return None
    file, _, factory = model.name.rpartition(":")
    return f"Effective paths of {f'{Path(file).name}:{factory}' if file.endswith('.py') else model.name}"
