"""Lowering of recurrent layers and cells. Their fused kernels hide the gates, so each time step is computed again.

Every step carries the ``part`` of the layer that it belongs to, such as ``hh_l0``. The steps of one part share a
name, and so are one layer whatever the sequence's length. Gates are constants, as they are everywhere else.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from effpath.capture.lowering.registry import NoRule, Op, lowers, lowers_function
from effpath.trace import Value
from effpath.trace.indexing import numbered, working


class Operand(NamedTuple):
    """A tensor, and its value if it holds neurons."""

    tensor: Tensor
    value: Value | None


class Weights(NamedTuple):
    ih: Tensor
    hh: Tensor
    ih_bias: Tensor | None = None
    hh_bias: Tensor | None = None
    hr: Tensor | None = None


class Cell:
    """One direction of one layer. ``project`` and ``begin`` set it up, and each ``advance`` is one time step."""

    def __init__(self, op: Op, weights: Weights, suffix: str = "") -> None:
        if any(map(op.value, weights)):
            raise NoRule("with weights that depend on the input")
        self._op, self._suffix, self._mode = op, suffix, op.name.removesuffix("_cell")
        self._dtype = working(weights.ih.dtype)
        self._weights = Weights(*map(op.constant, weights))

    def project(self, x: Operand) -> None:
        """The input's share of every gate, for all time steps at once."""
        self._input = self._linear("ih", x, self._weights.ih, self._weights.ih_bias)

    def begin(self, states: Sequence[Operand], rows: Tensor | None) -> None:
        """A constant state becomes neurons at which the path ends. ``rows`` are those of the first time step."""
        like = next(each for each in (self._input, *states) if each.value)
        rows = rows if like is self._input else None
        self.states = [
            state
            if state.value
            else self._step("initial", part, [like.value], state.tensor.to(self._dtype), rows=rows)
            for part, state in zip(("hidden", "cell"), states)
        ]

    def picked(self, part: str, states: Tensor, number: int) -> Operand:
        """This cell's row of the initial states of all layers."""
        if (value := self._op.value(states)) is None:
            return Operand(states[number], None)
        self._op.tracer.use(value, states)
        index = numbered(states)[number]
        return self._step("gather", part, [value], states[number].clone(), index=index)

    def advance(self, rows: Tensor | None, results: Sequence[Tensor] = ()) -> None:
        """Read these ``rows`` of the input, or all. ``results`` are the new states, where torch gave them."""
        hidden, memory, weights = self.states[0], self.states[-1], self._weights
        recurrent = self._linear("hh", hidden, weights.hh, weights.hh_bias)
        x, h = self._input.tensor, recurrent.tensor
        x = x if rows is None else x.flatten(0, -2)[rows]
        if self._mode == "lstm":
            write, keep, new, read = (x + h).chunk(4, -1)
            new, keep, read = new.tanh(), keep.sigmoid(), read.sigmoid()
            cell = self._remember(
                "cell", memory, recurrent, rows, new, keep, write.sigmoid(), None, results[1:]
            )
            shown = results[0] if results else read * cell.tensor.tanh()
            if weights.hr is None:
                hidden = self._scaled("hidden", cell, shown, read)
            else:
                projected = self._linear("hr", self._scaled("output", cell, shown, read), weights.hr, None)
                hidden = self._scaled("hidden", projected, projected.tensor.clone(), 1.0)
            self.states = [hidden, cell]
        elif self._mode == "gru":
            reset, keep, _ = (x + h).sigmoid().chunk(3, -1)
            new = (x.chunk(3, -1)[2] + reset * h.chunk(3, -1)[2]).tanh()
            self.states = [
                self._remember("hidden", memory, recurrent, rows, new, keep, 1 - keep, reset, results)
            ]
        else:
            relu = self._mode == "rnn_relu"
            new = results[0] if results else (x + h).relu() if relu else (x + h).tanh()
            self.states = [
                self._candidate("hidden", recurrent, rows, new, 0, None, off=0.0 if relu else None)
            ]

    def _remember(
        self,
        part: str,
        before: Operand,
        recurrent: Operand,
        rows: Tensor | None,
        new: Tensor,
        keep: Tensor,
        write: Tensor,
        reset: Tensor | None,
        results: Sequence[Tensor],
    ) -> Operand:
        """``keep * before + write * new``, as one sum over all the time steps that wrote to it."""
        gates = torch.stack([keep, write * new]).flatten(1)
        candidate = self._candidate("candidate", recurrent, rows, new, 2 * new.shape[-1], reset, gates=gates)
        assert before.value is not None
        last = before.value.base.step
        if last.kind == "memory" and last.output.shape == before.value.shape and last.inputs[0].holders():
            first, *written = last.inputs
            self._op.tracer.use(first, first.dense())
        else:
            first, written = before.value, []
            self._op.tracer.use(first, before.tensor)
        state = results[0] if results else torch.addcmul(write * new, keep, before.tensor)
        return self._step("memory", part, [first, *written, candidate.value], state)

    def _candidate(
        self, part: str, recurrent: Operand, rows: Any, new: Tensor, start: int, reset: Any, **args: Any
    ) -> Operand:
        inputs = [each for each in (self._input, recurrent) if each.value]
        for each in inputs:
            self._op.tracer.use(each.value, each.tensor)  # type: ignore[arg-type]
        args = {"off": None, "rows": rows, "start": start, "reset": reset} | args
        return self._step("candidate", part, [each.value for each in inputs], new, **args)

    def _scaled(self, part: str, x: Operand, result: Tensor, scale: Tensor | float) -> Operand:
        return self._step("affine", part, [x.value], result, scale=scale, shift=0.0, exact=False)

    def _linear(self, part: str, x: Operand, weight: Tensor, bias: Tensor | None) -> Operand:
        bias = None if bias is None else bias.to(self._dtype)
        result = F.linear(x.tensor.to(self._dtype), weight.to(self._dtype), bias)
        if x.value is None:
            return Operand(result, None)
        self._op.tracer.use(x.value, x.tensor, dense=True)
        *batch, feature = range(result.ndim)
        labels = [[*batch, feature], [result.ndim, feature], [*batch, result.ndim]]
        axes = [[*batch, None]]
        return self._step(
            "linear", part, [x.value], result, axes=axes, weight=weight, labels=labels, factor=1
        )

    def _step(self, kind: str, part: str, inputs: Sequence[Any], result: Tensor, **args: Any) -> Operand:
        self._op.emit(kind, inputs, result, part=part + self._suffix, channel_axis=-1, **args)
        return Operand(result, self._op.keep(result))


@lowers_function(torch.lstm_cell, torch.gru_cell, torch.rnn_tanh_cell, torch.rnn_relu_cell)
def cell(
    op: Op, input: Tensor, hx: Any, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None
) -> None:
    with torch.no_grad(), torch.autocast(input.device.type, enabled=False):
        one = Cell(op, Weights(w_ih, w_hh, b_ih, b_hh))
        states = [Operand(each.detach(), op.value(each)) for each in ([hx] if isinstance(hx, Tensor) else hx)]
        for state in states:
            if state.value:
                op.tracer.use(state.value, state.tensor, dense=True)
        one.project(Operand(input, op.value(input)))
        one.begin(states, None)
        one.advance(None, op.outputs)


@lowers_function(torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
def layers(op: Op, x: Tensor, *args: Any) -> None:
    """A stack of layers, in one direction or both, over a padded or a packed batch."""
    if packed := not isinstance(args[2], bool):
        sizes, hx, parameters, biased, depth, dropout, training, both = args
    else:
        hx, parameters, biased, depth, dropout, training, both, batch_first = args
    if training and dropout and depth > 1:
        raise NoRule(
            "with dropout between its layers, in training mode,",
            "Call model.eval(), or stack layers of their own with nn.Dropout between them.",
        )
    initial = [hx] if isinstance(hx, Tensor) else list(hx)
    times = _Times.packed(sizes, x.device) if packed else _Times.padded(x, batch_first)
    directions = 2 if both else 1
    count = len(parameters) // (depth * directions)
    finals: list[list[Sequence[Operand]]] = [[] for _ in initial]
    below = Operand(x, op.value(x))
    with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
        for layer in range(depth):
            histories = []
            for reverse in range(directions):
                number = layer * directions + reverse
                own = list(parameters[number * count : (number + 1) * count])
                weights = Weights(*(own if biased else [*own[:2], None, None, *own[2:]]))
                one = Cell(op, weights, f"_l{layer}" + "_reverse" * reverse)
                one.project(below)
                states = [one.picked(part, each, number) for part, each in zip(("hidden", "cell"), initial)]
                if not any(each.value for each in (below, *states)):
                    raise NoRule("with a constant input and state")
                histories.append(_run(one, states, times.rows(bool(reverse))))
                for final, history in zip(finals, histories[-1]):
                    final.append(history)
            below = _output(op, [each[0] for each in histories], times, layer, depth)
        for result, final in zip(op.outputs[1:], finals):
            _final_states(op, result, final, times.lengths)


class _Times(NamedTuple):
    """Where each sequence's time steps lie among the rows of the input."""

    table: Tensor
    """[time, sequence]. Past a sequence's end it holds no row of that sequence."""
    lengths: Tensor

    @staticmethod
    def padded(x: Tensor, batch_first: bool) -> _Times:
        rows = numbered(x[..., 0])
        table = rows.T if batch_first else rows
        return _Times(table, table.new_full(table.shape[1:], len(table)))

    @staticmethod
    def packed(sizes: Tensor, device: torch.device) -> _Times:
        sequence = torch.arange(int(sizes[0]))
        table = (sizes.cumsum(0) - sizes)[:, None] + sequence
        return _Times(table.to(device), (sequence < sizes[:, None]).sum(0).to(device))

    def rows(self, reverse: bool) -> Tensor:
        """[turn, sequence]: the row that is read. A sequence that has ended reads its last again, to no effect."""
        turn = torch.arange(len(self.table), device=self.table.device)[:, None].minimum(self.lengths - 1)
        return self.table.gather(0, self.lengths - 1 - turn if reverse else turn)


def _run(one: Cell, states: list[Operand], rows: Tensor) -> list[Any]:
    """For each of the cell's states, what it was after each turn."""
    one.begin(states, rows[0])
    history = []
    for turn in rows:
        one.advance(turn)
        history.append(one.states)
    return list(zip(*history))


def _output(op: Op, hidden: list[Sequence[Operand]], times: _Times, layer: int, depth: int) -> Operand:
    """A layer's hidden states in the order of the input's rows, the directions side by side."""
    states = [each for history in hidden for each in history]
    turns, (batch, width) = len(hidden[0]), states[0].tensor.shape
    every = torch.cat([each.tensor for each in states])
    numbers = numbered(every).view(len(hidden), turns, batch, width)
    running = torch.arange(turns, device=every.device)[:, None] < times.lengths
    index = numbers.new_empty(math.prod(op.output.shape[:-1]), len(hidden), width)
    for reverse, own in enumerate(numbers):
        index[times.rows(bool(reverse))[running], reverse] = own[running]
    index = index.view(op.output.shape)
    last = layer == depth - 1
    result = op.output if last else every.view(-1)[index]
    named: dict[str, Any] = {} if last else {"part": f"outputs_l{layer}"}
    op.emit("gather", _values(op, states), result, index=index, channel_axis=-1, **named)
    return Operand(result, op.keep(result))


def _final_states(op: Op, result: Tensor, histories: list[Any], lengths: Tensor) -> None:
    """Each sequence's state after its own last turn, for each layer and direction."""
    turns, place = (lengths - 1).unique(return_inverse=True)
    values = _values(op, [history[turn] for history in histories for turn in turns.tolist()])
    operand = torch.arange(len(histories), device=place.device)[:, None] * len(turns) + place
    index = operand[..., None] * result[0].numel() + numbered(result[0])
    op.emit("gather", values, result, index=index, channel_axis=-1)


def _values(op: Op, states: Sequence[Operand]) -> list[Value]:
    """The operands of a gather, held anew: a trace that keeps only its last layers may have let them go."""
    for tensor, value in states:
        op.tracer.use(value, tensor)  # type: ignore[arg-type]
    return [each.value for each in states if each.value]


@lowers("quantized_lstm quantized_gru")
@lowers(
    " ".join(f"quantized::quantized_{kind}_cell_dynamic" for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu"))
)
def quantised(op: Op, *_: Any, **__: Any) -> None:
    raise NoRule(
        "with packed weights", "Quantise the linear layers alone: quantize_dynamic(model, {nn.Linear})."
    )
