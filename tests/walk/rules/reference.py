"""The definition of an effective path, one neuron at a time. It shares no code with effpath."""

import itertools
import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch
from torch import nn


class Network(nn.Module):
    """Layers given as ``name=module`` (fed by the one before) or ``name=(module, *sources)``."""

    def __init__(self, **layers):
        super().__init__()
        self.sources = {}
        for before, (name, layer) in zip(["input", *layers], layers.items()):
            module, *self.sources[name] = layer if isinstance(layer, tuple) else (layer, before)
            self.add_module(name, module)

    def values(self, x):
        values = {"input": x}
        for name, sources in self.sources.items():
            values[name] = getattr(self, name)(*(values[source] for source in sources))
        return values

    def forward(self, x):
        return list(self.values(x).values())[-1]


class Add(nn.Module):
    def __init__(self, factor=1):
        super().__init__()
        self.factor = factor

    def forward(self, a, b):
        return a - b if self.factor == -1 else torch.add(a, b, alpha=self.factor)


class Product(nn.Module):
    def forward(self, a, b):
        return a * b


class Concatenate(nn.Module):
    def forward(self, *parts):
        return torch.cat(parts, 1)


class Reduce(nn.Module):
    def __init__(self, how, *axes):
        super().__init__()
        self.how, self.axes = how, axes

    def forward(self, x):
        return getattr(x, self.how)(self.axes, keepdim=True)


class Scale(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.scale = nn.Parameter(scale)

    def forward(self, x):
        return x * self.scale


class Term(NamedTuple):
    operand: int
    source: int
    value: float
    weight: int | None = None


class Path(NamedTuple):
    target: int
    neurons: dict  # layer: {neuron: direction}
    terms: dict  # layer: [(neuron, Term)]
    cases: set  # the corners of the definition that the walk met


def sign(value):
    return -1 if value < 0 else 1


def flat(position, shape):
    index = 0
    for place, size in zip(position, shape, strict=True):
        index = index * size + place
    return index


def unflat(index, shape):
    return tuple(int(place) for place in np.unravel_index(index, shape))


def grid(sizes):
    return itertools.product(*map(range, sizes))


def each_axis(value, axes):
    return (value,) * axes if isinstance(value, int) else tuple(value)


def broadcast(position, shape):
    return flat([place if size > 1 else 0 for place, size in zip(position, shape, strict=True)], shape)


def unpadded(place, size, mode):
    """The place that a padded one copies, or None for constant padding."""
    if 0 <= place < size:
        return place
    if mode == "reflect":
        return -place if place < 0 else 2 * (size - 1) - place
    return {"replicate": min(max(place, 0), size - 1), "circular": place % size, "zeros": None}[mode]


def linear_terms(layer, x, position):
    weight = layer.weight.detach().numpy()
    for i in range(layer.in_features):
        source, which = (*position[:-1], i), (position[-1], i)
        yield Term(0, flat(source, x.shape), weight[which] * x[source], flat(which, weight.shape))


def convolution_terms(layer, x, position):
    weight, (channel, *place) = layer.weight.detach().numpy(), position
    ins, outs = layer.in_channels // layer.groups, layer.out_channels // layer.groups
    padding = layer.padding
    if isinstance(padding, str):
        padding = [(padding == "same") * d * (k - 1) // 2 for d, k in zip(layer.dilation, layer.kernel_size)]
    for tap in grid(layer.kernel_size):
        at = []
        for o, k, s, p, d, size in zip(place, tap, layer.stride, padding, layer.dilation, x.shape[1:]):
            if layer.transposed:
                i, rest = divmod(o + p - k * d, s)
                at.append(i if rest == 0 and 0 <= i < size else None)
            else:
                at.append(unpadded(o * s - p + k * d, size, layer.padding_mode))
        if None in at:
            continue
        for i in range(ins):
            source = (channel // outs * ins + i, *at)
            which = (source[0], channel % outs, *tap) if layer.transposed else (channel, i, *tap)
            yield Term(0, flat(source, x.shape), weight[which] * x[source], flat(which, weight.shape))


def window(layer, x, y, position):
    """The sources of a pool's output, and what their sum is divided by."""
    axes, ranges, padded = x.ndim - 1, [], 1
    for axis, (o, size) in enumerate(zip(position[1:], x.shape[1:])):
        if "Adaptive" in type(layer).__name__:
            outputs = y.shape[axis + 1]
            places = range(o * size // outputs, -(-(o + 1) * size // outputs))
        else:
            settings = layer.kernel_size, layer.stride, layer.padding, getattr(layer, "dilation", 1)
            k, s, p, d = (each_axis(setting, axes)[axis] for setting in settings)
            places = [o * s - p + i * d for i in range(k) if o * s - p + i * d < size + p]
        padded *= len(places)
        ranges.append([place for place in places if 0 <= place < size])
    sources = [(position[0], *at) for at in itertools.product(*ranges)]
    divisor = padded if getattr(layer, "count_include_pad", False) else len(sources)
    return sources, getattr(layer, "divisor_override", None) or divisor


def reduced(layer, x, position):
    axes = [axis % (x.ndim + 1) - 1 for axis in layer.axes]
    return list(itertools.product(*(range(x.shape[a]) if a in axes else [o] for a, o in enumerate(position))))


def sum_terms(layer, inputs, y, position):
    """All terms of one output, or None if the layer is no sum."""
    x = inputs[0]
    if isinstance(layer, nn.Linear):
        return list(linear_terms(layer, x, position))
    if "Conv" in type(layer).__name__:
        return list(convolution_terms(layer, x, position))
    if "AvgPool" in type(layer).__name__:
        sources, divisor = window(layer, x, y, position)
        return [Term(0, flat(source, x.shape), x[source] / divisor) for source in sources]
    if isinstance(layer, Reduce) and layer.how in ("mean", "sum"):
        sources = reduced(layer, x, position)
        divisor = len(sources) if layer.how == "mean" else 1
        return [Term(0, flat(source, x.shape), x[source] / divisor) for source in sources]
    if isinstance(layer, Add):
        a, b = (broadcast(position, each.shape) for each in inputs)
        return [Term(0, a, inputs[0].flat[a]), Term(1, b, layer.factor * inputs[1].flat[b])]
    return None


def critical(terms, direction, theta, cases):
    total = sum(direction * term.value for term in terms)
    ranked = sorted(terms, key=lambda term: (-direction * term.value, term.operand, term.source))
    positive = [term for term in ranked if direction * term.value > 0]
    if theta == 1:
        return positive
    if total <= 0 and positive:
        cases.add("total not positive")
    taken, reached = [], 0
    for term in positive:
        if taken and reached >= theta * total:
            if term.value == taken[-1].value:
                cases.add("tie")
            break
        taken.append(term)
        reached += direction * term.value
    return taken


def scale_of(layer, position, shape):
    """The constant that a norm or a scale multiplies one element by, statistics aside."""
    if isinstance(layer, Scale):
        return layer.scale.detach().expand(shape)[position].item()
    if layer.weight is None:
        return 1
    if isinstance(layer, nn.LayerNorm | nn.RMSNorm):
        return layer.weight[position[-layer.weight.ndim :]].item()
    return layer.weight[position[0]].item()


def handed_on(layer, inputs, gates, y, position, direction, cases):
    """The (operand, source, direction) that one output of a layer other than a sum makes critical."""
    x, same = inputs[0], flat(position, y.shape)
    if "MaxPool" in type(layer).__name__ or isinstance(layer, Reduce):
        sources = (
            reduced(layer, x, position) if isinstance(layer, Reduce) else window(layer, x, y, position)[0]
        )
        return [(0, flat(max(sources, key=x.__getitem__), x.shape), direction)]
    if "Norm" in type(layer).__name__ or isinstance(layer, Scale):
        scale = scale_of(layer, position, y.shape)
        cases.add("zero scale" if scale == 0 else "negative scale" if scale < 0 else "positive scale")
        return [(0, same, direction * sign(scale))] if scale else []
    if isinstance(layer, Concatenate):
        for operand, part in enumerate(inputs):
            if same < part.size:
                return [(operand, same, direction)]
            same -= part.size
    if isinstance(layer, Product):
        at = [broadcast(position, each.shape) for each in inputs]
        factors = [each.flat[i] for each, i in zip(inputs, at)]
        if gates[0] != gates[1]:
            gate = gates.index(True)
            return [(1 - gate, at[1 - gate], direction)] if factors[gate] else []
        return [(i, at[i], direction * sign(factors[1 - i])) for i in (0, 1) if factors[1 - i]]
    if isinstance(layer, nn.ReLU | nn.ReLU6 | nn.Hardswish | nn.Hardsigmoid) and y[position] == 0:
        cases.add("switched off")
        return []
    return [(0, same, direction)]  # an activation, or a change of shape


def walk(network, values, theta=0.5, rank=1, target=None, direction=None):
    """The path of one sample, from the value of each layer as an array without the batch axis."""
    last = list(values)[-1]
    logits = values[last].ravel()
    if target is None:
        target = sorted(range(len(logits)), key=lambda i: -logits[i])[rank - 1]
    asked = defaultdict(lambda: defaultdict(set))
    asked[last][target].add(direction or sign(logits[target]))
    path = Path(target, defaultdict(dict), defaultdict(list), set())
    for name in reversed(values):
        y = values[name]
        for neuron, wishes in sorted(asked[name].items()):
            if len(wishes) > 1:
                path.cases.add("conflict")
            path.neurons[name][neuron] = wishes.pop() if len(wishes) == 1 else sign(y.flat[neuron])
        if name == "input":
            break
        layer, sources = getattr(network, name), network.sources[name]
        inputs = [values[source] for source in sources]
        gates = [
            isinstance(getattr(network, s, None), nn.Sigmoid | nn.Hardsigmoid | nn.Softmax) for s in sources
        ]
        for neuron, d in path.neurons[name].items():
            position = unflat(neuron, y.shape)
            terms = sum_terms(layer, inputs, y, position)
            if terms is None:
                for operand, source, wish in handed_on(layer, inputs, gates, y, position, d, path.cases):
                    asked[sources[operand]][source].add(wish)
                    path.terms[name].append((neuron, Term(operand, source, math.nan)))
                continue
            for term in critical(terms, d, theta, path.cases):
                asked[sources[term.operand]][term.source].add(sign(inputs[term.operand].flat[term.source]))
                path.terms[name].append((neuron, term))
    return path


def paths(network, x, target=None, **options):
    with torch.no_grad():
        values = {name: value.double().numpy() for name, value in network.values(x).items()}
    return [
        walk(
            network,
            {name: value[i] for name, value in values.items()},
            target=target[i] if np.ndim(target) else target,
            **options,
        )
        for i in range(len(x))
    ]
