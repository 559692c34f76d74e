"""Layer names. They depend on the model's code alone, not on the process, device or grad mode."""

import sys
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from effpath.core.errors import UnsupportedError
from effpath.core.models import Model, module_of
from effpath.trace import Step, Value
from effpath.trace.graph import MOVES

_SPELLINGS = {"truediv": "div", "true_divide": "div", "divide": "div", "multiply": "mul", "subtract": "sub"}
_OPERATORS = ("add", "sub", "mul", "truediv", "div", "matmul", "pow")


def op_name(function: Any) -> str:
    """One name for all spellings of an op: ``x + y``, ``x += y``, ``x.add_(y)`` and ``torch.add(x, y)``."""
    name = function if isinstance(function, str) else getattr(function, "__name__", type(function).__name__)
    if name == "__get__":  # a property, such as x.T
        name = getattr(function.__self__, "__name__", "property")
    if name.startswith(("__i", "__r")) and name[3:-2] in _OPERATORS:
        name = name[3:]
    name = name.split(".")[0].strip("_")
    return _SPELLINGS.get(name, name)


def class_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def unwrap(model: Model) -> nn.Module:
    """The module inside a loaded model, ``DataParallel``, ``DistributedDataParallel`` and ``torch.compile``."""
    model, dynamo = module_of(model), sys.modules.get("torch._dynamo.eval_frame")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap(model.module)
    return unwrap(model._orig_mod) if dynamo and isinstance(model, dynamo.OptimizedModule) else model


def children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """A module's children, unwrapped. Parametrizations and packed parameters are weights, and no layers."""
    if not module._modules:
        return []
    return [
        (name, unwrap(child))
        for name, child in module.named_children()
        if not isinstance(next(child.children(), None), ParametrizationList) and name != "_packed_params"
    ]


def is_plain(module: nn.Module) -> bool:
    """Whether it is one of torch's own layers, whose call of a function is no layer of its own."""
    return type(module).__module__.startswith(("torch.nn.", "torch.ao.nn.")) and not children(module)


def module_names(model: nn.Module) -> dict[nn.Module, str]:
    """Each module's path. One that is registered twice goes by its first."""
    names: dict[nn.Module, str] = {}

    def visit(module: nn.Module, path: str) -> None:
        if hasattr(module, "_c") and hasattr(module, "inlined_graph"):
            raise UnsupportedError(
                f"{f'Layer {path!r}' if path else 'The model'} is TorchScript, which hides its layers from "
                "hooks. Pass the module that it was scripted or traced from."
            )
        if module not in names:
            names[module] = path
            for name, child in children(module):
                visit(child, joined(path, name))

    visit(model, "")
    return names


def joined(owner: str, name: str) -> str:
    return f"{owner}.{name}" if owner else name


class Names:
    """Hands out ``relu``, ``relu#2``, ... within one forward pass."""

    def __init__(self, module_paths: frozenset[str]) -> None:
        self._module_paths = module_paths
        self._counts: dict[str, int] = {}
        self._experts: dict[int, tuple[Tensor, str]] = {}
        """Slices of a parameter that the input chose, as ``weights[expert]`` is, each with its name."""

    def of_op(self, owner: str, op: str) -> str:
        """The stem for a functional op. It steps aside for a module of the same name."""
        stem = joined(owner, op)
        return f"{stem}_op" if stem in self._module_paths else stem

    def of_call(
        self, owner: str, module: nn.Module | None, op: str, args: Sequence[Any], signal: bool
    ) -> str:
        """The stem for a function called in ``module``. Without ``signal``, it works on masks alone.

        That work is counted apart, since models skip it for a batch that has no padding.
        """
        if op == "linear" and isinstance(module, nn.MultiheadAttention) and args[1] is module.out_proj.weight:
            return joined(owner, "out_proj")
        for argument in args if self._experts else ():
            if id(argument) in self._experts:
                owner = joined(owner, self._experts[id(argument)][1])
        return self.of_op(owner, op if signal or "embedding" in op else f"int_{op}")

    def note_expert(self, module: nn.Module, weights: Tensor, index: Any, chosen: Tensor) -> None:
        """Name layers after the expert whose weights they use, since which experts run varies with the batch."""
        one_of_many = isinstance(index, Tensor) and not index.ndim and weights.ndim == 3
        if one_of_many and isinstance(weights, nn.Parameter):
            name = next((name for name, each in module.named_parameters() if each is weights), "expert")
            self._experts[id(chosen)] = chosen, f"{name}[{int(index)}]"

    def peek(self, stem: str) -> str:
        return f"{stem}#{self._counts[stem] + 1}" if stem in self._counts else stem

    def take(self, stem: str) -> str:
        count = self._counts[stem] = self._counts.get(stem, 0) + 1
        return f"{stem}#{count}" if count > 1 else stem

    def give(self, name: str, steps: list[Step], outputs: list[Value]) -> list[Step]:
        """Name the steps of one function call, and return those that got the call's own name."""
        made = [
            step
            for step in steps
            if step.kind != "reshape" and "part" not in step.args and step.kind != "input"
        ]
        if len(made) < len(steps):
            self._give_parts(name.rpartition(".")[0], steps)
        mains = list(dict.fromkeys(value.base.step for value in outputs if value.base.step in made))
        if len(mains) == 1 and mains[0].kind in MOVES:
            cores = [s for s in made if s.kind not in MOVES and s.output.dtype.is_floating_point]
            mains = cores if len(cores) == 1 else mains
        for i, step in enumerate(mains):
            step.name = name if len(mains) == 1 else f"{name}[{i}]"
        for step in made:
            step.name = step.name or self.take(f"{name}.{step.kind}")
        return mains

    def _give_parts(self, owner: str, steps: list[Step]) -> None:
        """The time steps of one part of a recurrent layer share a name."""
        names: dict[str, str] = {}
        for step in steps:
            if part := step.args.get("part"):
                step.name = names[part] = names.get(part) or self.take(self.of_op(owner, part))
