"""Reads a checkpoint without running any code in it, and finds the model's weights inside."""

import copy
import pickle
import re
from collections import Counter, OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from effpath.core.messages import InputError, cause, note, some

State = dict[str, torch.Tensor]


class _Skipped:
    """Takes the place of a plain value beside the weights. It is not built, so none of its code runs."""

    def __init__(self, *_: object) -> None: ...
    def __setstate__(self, _: object) -> None: ...


class _AsDict:
    """Takes the place of a kind of dict, which may hold the weights."""

    def __new__(cls, *_: object) -> Any:
        return OrderedDict()


def _as_list(*_: object) -> list[Any]:
    return []


_PLAIN_VALUES = {
    "argparse": "Namespace",
    "builtins": "bool dict float frozenset int list range slice str tuple",
    "datetime": "date datetime time timedelta timezone",
    "decimal": "Decimal",
    "fractions": "Fraction",
    "numpy": "dtype ndarray float16 float32 float64 int32 int64 uint8",
    "numpy.core.multiarray": "scalar _reconstruct",
    "numpy._core.multiarray": "scalar _reconstruct",
    "pathlib": "Path PosixPath WindowsPath PurePosixPath PureWindowsPath",
    "pathlib._local": "Path PosixPath WindowsPath PurePosixPath PureWindowsPath",
    "types": "SimpleNamespace",
    "uuid": "UUID",
}
_DICTS = (
    "collections.defaultdict",
    "easydict.EasyDict",
    "lightning.fabric.utilities.data.AttributeDict",
    "lightning_fabric.utilities.data.AttributeDict",
    "pytorch_lightning.utilities.parsing.AttributeDict",
)
_STAND_INS: list[Any] = [
    *((_Skipped, f"{module}.{name}") for module, names in _PLAIN_VALUES.items() for name in names.split()),
    *((_AsDict, name) for name in _DICTS),
    (_as_list, "collections.deque"),
]
_WRAPPERS = re.compile(r"^((module|_orig_mod)\.)+")  # DataParallel's and torch.compile's


def load_weights(module: nn.Module, file: Path) -> None:
    state = find_state(module, file)
    if hasattr(module, "save_pretrained") and state.keys() - module.state_dict().keys():
        state = _under_current_names(module, state)
    load_state(module, state, file)


def _under_current_names(module: Any, state: State) -> State:
    """transformers saves some families under older names and layouts, which only ``from_pretrained`` reads."""
    try:
        twin, report = type(module).from_pretrained(
            None, config=copy.deepcopy(module.config), state_dict=state, output_loading_info=True
        )
    except Exception:  # load_state names what does not fit
        return state
    return state if any(report.values()) else twin.state_dict()


@contextmanager
def _standing_in() -> Iterator[None]:
    """Other libraries allow some of the same names, such as ``defaultdict``, and either entry could then win."""
    others, names = torch.serialization.get_safe_globals(), {name for _, name in _STAND_INS}
    kept = [e for e in others if isinstance(e, tuple) or f"{e.__module__}.{e.__qualname__}" not in names]
    try:
        torch.serialization.clear_safe_globals()
        torch.serialization.add_safe_globals([*kept, *_STAND_INS])
        yield
    finally:
        torch.serialization.clear_safe_globals()
        torch.serialization.add_safe_globals(others)


def _read(file: Path) -> object:
    if not file.exists():
        raise InputError(f"There is no file {file}.")
    try:
        if file.is_dir():
            shards = map(safetensors.torch.load_file, sorted(file.glob("model*.safetensors")))
            return {name: tensor for shard in shards for name, tensor in shard.items()}
        if file.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(file)
        with _standing_in():
            return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:
        pickled = (
            re.search(r"GLOBAL (\S+)", str(error)) if isinstance(error, pickle.UnpicklingError) else None
        )
        problem = (
            f"holds a pickled {pickled[1]}, and loading that could run code"
            if pickled
            else f"is damaged or is not a checkpoint ({type(error).__name__})"
        )
        raise InputError(
            f"{file} {problem}. Save the weights alone: torch.save(model.state_dict(), FILE)."
        ) from error


def _states(value: object, where: str = "") -> Iterator[tuple[str, State]]:
    """Every mapping of names to tensors in a checkpoint, with the keys that lead to it."""
    if not isinstance(value, Mapping) or where.count("/") > 3:
        return
    if state := {k: v for k, v in value.items() if isinstance(k, str) and isinstance(v, torch.Tensor)}:
        yield where.strip("/"), state
    for key, inner in value.items():
        yield from _states(inner, f"{where}/{key}")


def find_state(module: nn.Module, file: Path) -> State:
    """The part of the checkpoint that has most of the model's names, under the model's names."""
    names = {_WRAPPERS.sub("", name): name for name in module.state_dict()}
    found = [(where, _renamed(state, names)) for where, state in _states(_read(file))]
    if not found:
        raise InputError(f"{file} holds no state dict. Save one with torch.save(model.state_dict(), FILE).")
    matches = [len(state.keys() & names.values()) for _, state in found]
    best = [item for item, count in zip(found, matches) if count == max(matches)]
    where, state = min(best, key=lambda item: "ema" in item[0].lower())
    if len(best) > 1 and max(matches):
        note(f"{file} has weights under {some(key for key, _ in best)}. Using {where!r}.")
    return state


def _renamed(state: State, names: Mapping[str, str]) -> State:
    """Take off the prefix, such as ``module.`` or Lightning's ``model.``, that hides most of the names."""
    prefixes: Counter[str] = Counter()
    for key in state:
        starts = [0, *(dot.end() for dot in re.finditer(r"\.", key))]
        prefixes.update(key[:start] for start in starts if key[start:] in names)
    prefix = max(prefixes, key=lambda text: (prefixes[text], -len(text)), default="")
    inside = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
    return {names.get(key, key): value for key, value in inside.items()}


def load_state(module: nn.Module, state: State, file: Path) -> None:
    remedy = "Check that it is the network that was saved."
    try:
        missing, unexpected = module.load_state_dict(state, strict=False)
    except RuntimeError as error:
        detail = next((line.strip() for line in str(error).splitlines()[1:]), cause(error))
        raise InputError(f"{file} does not fit the model: {detail} {remedy}") from error
    own = module.state_dict(keep_vars=True)
    loaded = {id(own[name]) for name in state if name in own}  # safetensors keeps one name of tied weights
    missing = [name for name in missing if id(own.get(name)) not in loaded]
    problems = [f"it lacks {some(missing, 3)}"] if missing else []
    problems += [f"the model has no {some(unexpected, 3)}"] if unexpected else []
    if problems:
        raise InputError(f"{file} does not fit the model: {'; '.join(problems)}. {remedy}")
