"""Sites: the tensors of a forward pass that hold units. Each is an output of one call of a torch function."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from effpath.capture.forward import Call, ForwardPass, Observer
from effpath.capture.names import children
from effpath.capture.tracer import Tracer
from effpath.core.structure import map_tensors, tensors
from effpath.effects.neurons import ROUTED, could_be_neurons, handed_to_weights, routing
from effpath.trace import Step, Value

Key = tuple[str, int]
"""A call's name and the number of its output. It is the same in every pass over like inputs."""
_CLOSING: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": torch.log,
    "log_softmax": torch.clone,
    "sigmoid": torch.logit,
}
_LOOK_BACK = 12


@dataclass(eq=False)
class Site:
    key: Key
    kind: str
    """``"channel"``, ``"head"``, ``"embedding"`` or ``"input"``."""
    value: Value
    named_by: Step
    """A layer has its final name only once its module has returned."""
    given_name: str = ""
    weight: Tensor | None = None
    bias: Tensor | None = None
    lead: Sequence[int] = ()
    """An attention step's axes of samples and heads."""
    features: Sequence[int] = ()
    data: Tensor | None = field(default=None, repr=False)

    @property
    def name(self) -> str:
        return self.given_name or self.named_by.name

    @property
    def routed(self) -> bool:
        """Whether its rows are tokens sorted by expert, and so are other tokens for another input."""
        return self.value.base.step.kind == "experts" or self.name.endswith(ROUTED)

    @property
    def described(self) -> str:
        return "the input" if self.kind == "input" else f"layer {self.name!r}"


def attention_axes(step: Step, tracer: Tracer) -> tuple[list[int], list[int]] | None:
    """If a step is attention, fused or written by hand: its output's leading axes, and those of a head's width."""
    last = len(step.output.shape) - 1
    if step.kind == "attention":
        return [*range(last - 1)], [last]
    if step.kind != "mix" or not step.args:
        return None
    earlier = (each.output for each in tracer.trace.steps[max(step.index - _LOOK_BACK, 0) : step.index])
    weights = step.args["weight"].numel()
    if not any(tracer.patterns.is_probabilities(each) and each.size == weights for each in earlier):
        return None
    of_values, of_weights, of_output = step.args["labels"]
    queries = [label for label in of_weights if label not in of_values][-1:]
    features = [axis for axis, label in enumerate(of_output) if label not in of_weights]
    return [a for a, label in enumerate(of_output) if label in of_weights and label not in queries], features


def site_of(key: Key, value: Value, made: Sequence[Step], tracer: Tracer) -> Site | None:
    """The site of an output, if the steps that its call ``made`` give it units by default."""
    step = value.base.step
    if step not in made or not value.size:
        return None
    if axes := attention_axes(step, tracer):
        return Site(key, "head", step.output, step, lead=axes[0], features=axes[1])
    if step.kind == "embedding":
        return Site(key, "embedding", value, step)
    return Site(key, "channel", value, step) if any(each.weighted for each in made) else None


class SiteOutput(NamedTuple):
    call: int
    output: int
    address: int
    """Values that are held lie elsewhere once the model has overwritten their tensor."""


class SiteFinder(Observer):
    """Finds the sites of a pass, and shows each to ``touch``. ``chosen`` names sites to take instead of the usual."""

    takes_over = True
    finds_neurons = False
    last_token_only = False
    """Whether it needs no other logits of a language model than those which are explained."""
    kind: Hashable = None
    """Finders of one kind act at the same calls, so one can ``repeat`` another's pass. ``None`` needs the trace."""

    def __init__(self, parameters: Mapping[int, str], chosen: Mapping[Key, str] | None = None) -> None:
        self.sites: list[Site] = []
        self.own_tracer = Tracer(window=0)
        self.parameters, self.chosen = parameters, chosen
        self.neurons: list[Site] = []
        """With ``finds_neurons``, the layers of neurons. During the pass, all that could be."""
        self.rules: dict[int, Any] = {}
        """By a call's number, what else has to be done there again."""
        self.touched: dict[Site, SiteOutput] = {}
        """In a pass that is logged, where each site was met."""
        self.made_by: dict[Value, Key] = {}
        self.logits: dict[Value, Any] = {}
        """For the input of each recent softmax or sigmoid, a function that gives its tensor."""

    def start_over(self) -> None:
        """Forget a pass that turned out not to repeat the earlier one."""
        self.sites.clear()
        self.own_tracer, self.neurons, self.rules, self.made_by = Tracer(window=0), [], {}, {}

    def touch(self, site: Site, tensor: Tensor, call: Call) -> Tensor:
        """Give the tensor that the model goes on with. It runs hidden from the trace."""
        return tensor

    def tracer(self) -> Tracer:
        return self.own_tracer

    def ran(self, forward: ForwardPass, call: Call) -> None:
        tracer = self.own_tracer
        made = tracer.trace.steps[call.first_step :]
        outputs = tensors(call.output)
        for number, tensor in enumerate(outputs):
            if not tensor.is_floating_point() or not (value := tracer.value(tensor)):
                continue
            self.made_by.setdefault(value.base, (call.name, number))
            self._note_closing(value, tensor, call)
            if not forward.open_calls:
                continue
            if site := self._site((call.name, number), value, made, call):
                self.sites.append(site)
            elif self.finds_neurons and value.base.step in made and could_be_neurons(call, made, tracer):
                self.neurons.append(site := Site((call.name, number), "channel", value, value.base.step))
                if (owner := call.owner) and owner.module is not None and not children(owner.module):
                    site.given_name = owner.name
            else:
                continue
            if len(call.layers) == len(outputs):
                site.named_by = call.layers[number]
            if (new := self._touch_output(site, tensor, call)) is not tensor:
                tracer.bind(new, value)
            if log := tracer.log:
                log.slots[id(new)] = len(log.calls) - 1, number
                self.touched[site] = SiteOutput(len(log.calls) - 1, number, tensor.data_ptr())

    def _touch_output(self, site: Site, tensor: Tensor, call: Call) -> Tensor:
        if (new := self.touch(site, tensor, call)) is not tensor:
            call.output = map_tensors(lambda each: new if each is tensor else each, call.output)
        return new

    def repeat(self, number: int, sites: Sequence[tuple[int, Site]], call: Call) -> None:
        """Run call ``number`` of a pass that is not traced, and touch the sites among its outputs."""
        call.output = call.function(*call.args, **call.kwargs)
        for output, site in sites:
            self._touch_output(site, tensors(call.output)[output], call)

    def finish(self, forward: ForwardPass, output: Any) -> None:
        """Keep the neurons that a weighted layer reads. An activation of several ops goes by its module's name."""
        trace, candidates, self.neurons = self.own_tracer.trace, self.neurons, []
        readers = handed_to_weights(trace, {site.value.base for site in candidates}) if candidates else {}
        for site in candidates:
            if (reader := readers.get(site.value.base)) is None:
                site.data = None
                continue
            self.neurons.append(site)
            if routing(site.value, trace):  # which experts run varies, and only their weights keep a name
                weights = reader.name.rpartition(".")[0]
                site.given_name = (weights if weights.endswith("]") else reader.name) + ROUTED
            elif trace.outputs.get(site.given_name, site.value).base is not site.value.base:
                site.given_name = ""

    def _site(self, key: Key, value: Value, made: Sequence[Step], call: Call) -> Site | None:
        site = site_of(key, value, made, self.own_tracer)
        if site and site.kind == "head":
            self.logits.clear()
        if site and site.kind == "channel":
            constants = [
                each for each in tensors((call.args, call.kwargs)) if not self.own_tracer.value(each)
            ]
            weights = [each for each in constants if each.ndim > 1]
            biases = [each for each in constants if each.ndim == 1]
            site.weight, site.bias = (found[0] if len(found) == 1 else None for found in (weights, biases))
            learned = any(storage_key(each) in self.parameters for each in constants)
            if not learned and all(map(self.own_tracer.patterns.is_mask, value.base.step.inputs)):
                site = None  # such as the angles of a rotary embedding
        if self.chosen is None:
            return site
        if key not in self.chosen:
            return site if site and site.kind == "embedding" else None
        site = site or Site(key, "channel", value, value.base.step)
        site.kind, site.given_name = "head" if site.kind == "head" else "channel", self.chosen[key]
        return site

    def _note_closing(self, value: Value, output: Tensor, call: Call) -> None:
        step = value.base.step
        function = step.args.get("function", "")
        if step.index >= call.first_step and ("softmax" in function or "sigmoid" in function):
            given = [each for each in tensors(call.args) if self.own_tracer.value(each) is step.inputs[0]]
            if given:
                self.logits[step.inputs[0]] = lambda: given[0]
            elif function in _CLOSING:  # written by hand, or in place
                self.logits[step.inputs[0]] = lambda: _CLOSING[function](output)


def storage_key(tensor: Tensor) -> int:
    """What a parameter shares with its transposes and slices."""
    return id(tensor if tensor._base is None else tensor._base)
