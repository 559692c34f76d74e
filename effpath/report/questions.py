"""What a path or circuit explains, in words."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from scipy.special import expit

from effpath.effects.circuit import Circuit
from effpath.paths.sample import SamplePath
from effpath.paths.tokens import words
from effpath.report.wording import number, percent, shown_names

NOUNS = {"regression": "output", "multi-label": "label", "next-token": "token"}


@dataclass(frozen=True)
class QuestionWording:
    target: str
    title: str
    """As in "Why bee rather than ant?"."""
    answer: str
    """The score, as a sentence."""
    raises: str
    """What a positive value means, as in "for bee"."""
    lowers: str
    caution: str | None = None
    hue: int = 1
    """-1 for class 0 of two. Its evidence is blue, so that each class has one colour throughout the page."""

    @staticmethod
    def of_answer(log_probability: float) -> QuestionWording:
        answer = f"The model gives it a probability of {percent(math.exp(min(log_probability, 0)))}."
        answer += f" The score is the log of that, {number(log_probability)}."
        return QuestionWording("the answer", "Why this whole answer?", answer, "for the answer", "against it")

    @staticmethod
    def of_circuit(circuit: Circuit) -> QuestionWording:
        circuit = _plainly_named(circuit)
        target = "the score" if circuit.target is None else circuit.settings.class_name(circuit.target)
        mean = "" if circuit.samples == 1 else f", as the mean of {circuit.samples:,} samples"
        title = f"What decides {circuit.explains}?"
        hue = _hue(circuit.settings.task, circuit.settings.classes, circuit.target)
        return QuestionWording(
            target,
            title,
            f"The score is {number(circuit.score)}{mean}.",
            f"for {target}",
            "against",
            None,
            hue,
        )


@dataclass(frozen=True)
class EffectWording:
    """What a circuit's effects are of."""

    score: str
    """As in "bee rather than ant"."""
    stand_in: str
    may_saturate: bool
    """Whether they rest on one gradient of a transformer, which is flat where the model is sure."""

    @staticmethod
    def of(circuit: Circuit) -> EffectWording:
        settings, heads = circuit.settings, any(layer.kind == "head" for layer in circuit.units)
        return EffectWording(
            _plainly_named(circuit).explains,
            settings.stand_in,
            heads and (settings.steps, settings.rule) == (1, "gradient"),
        )


def _plainly_named(circuit: Circuit) -> Circuit:
    """With short class names. Of two classes, the rest is the other one."""
    settings = circuit.settings
    if settings.against == "rest" and settings.classes == 2 and circuit.target is not None:
        circuit = replace(circuit, against=1 - circuit.target)
    names = tuple(shown_names(settings.class_names or (), settings.task))
    return replace(circuit, settings=replace(settings, class_names=names))


def question_of(path: SamplePath, class_name: Callable[[int], str | None]) -> QuestionWording:
    origin, against, score = path.batch.origin, path.against, path.score
    noun = "neuron" if origin.start is not None else NOUNS.get(origin.task, "class")
    quantity = origin.task == "regression" or origin.start is not None
    value = "value" if quantity else "logit"

    def named(index: int) -> str:
        own = origin.class_names and origin.class_name(index)
        name = (own or class_name(index)) if quantity else (class_name(index) or own)
        return name or f"{noun} {index}"

    if against == "rest" and origin.classes == 2:
        against = 1 - path.target
    target, place = named(path.target), _place(path)
    sides = (
        (f"raises {'it' if len(target) > 30 else target}", "lowers it")
        if quantity
        else (f"for {target}", f"against {target}")
    )
    if isinstance(against, int):
        rival = named(against)
        answer = f"Its {value} is {number(abs(score))} {'above' if score >= 0 else 'below'} that of {rival}."
        title, sides = (
            f"Why {target} rather than {rival}{place}?",
            (sides[0], sides[1] if quantity else f"for {rival}"),
        )
    elif against is not None:
        title = f"Why {target} rather than any other {noun}{place}?"
        probability = percent(min(expit(score), 0.9999))
        answer = f"The model gives it a probability of {probability}: log odds of {number(score)}."
    elif path.layer_table.by_relevance:
        title, answer = f"What decides {target}{place}?", f"Its {value} is {number(path.logit)}."
    else:
        title = f"What {'raised' if path.direction > 0 else 'lowered'} {target}{place}?"
        answer = f"Its {value} is {number(path.logit)}."
    caution = ""
    if path.direction < 0 and not path.layer_table.by_relevance:
        title = title if against is None else f"What spoke against {target}{place}?"
        if not quantity:
            caution = f"This path shows evidence against {target}: it follows what lowered the score."
        if not quantity and against is None and origin.direction is None and origin.task != "multi-label":
            caution += (
                ' That is because the logit is negative. For the evidence in favour, use against="rest".'
            )
    return QuestionWording(
        target, title, answer, *sides, caution or None, _hue(origin.task, origin.classes, path.target)
    )


def _hue(task: str, classes: int, target: int | None) -> int:
    return -1 if task == "classification" and classes == 2 and target == 0 else 1


def _place(path: SamplePath) -> str:
    read = [each for each in (path.tokens or ())[(path.position or 0) + 1 :] if each]
    if path.position is None or (path.batch.origin.task == "next-token" and path.tokens and not read):
        return ""  # a prompt's next token needs no place
    if len(path.input_layers) > 1 and path.layer_table.by_relevance:
        return f" as token {path.position + 1} of the answer"
    where = "after" if path.batch.origin.task == "next-token" else "at"
    if path.tokens is None or path.position >= len(path.tokens):
        return f" {where} position {path.position}"
    return f" {where} “{words(path.tokens)[path.position].strip()}” (position {path.position})"
