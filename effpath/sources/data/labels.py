"""Maps the labels as the data spells them to the model's own classes."""

import difflib
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

from effpath.core.class_indices import IGNORED
from effpath.core.messages import InputError, some, warn

_LINES_SHOWN = 12


class UnknownLabels(InputError):
    """The labels do not say which of the model's classes they are."""

    def __init__(self, message: str, label: str) -> None:
        super().__init__(message)
        #: One label that has no class.
        self.label = label


@dataclass(frozen=True)
class LabelMap:
    #: The class of each spelling of a label.
    classes: dict[str, int]
    #: A name for each of the model's classes: its own, else the data's, else its index.
    names: tuple[str, ...]
    how: str

    def describe(self, labels: Sequence[str], noun: str = "samples") -> str:
        """The mapping as a table for a person to check. One that was assumed is shown whole."""
        counts = Counter(labels)
        shown = sorted(counts, key=lambda label: (self.classes[label], label))
        if "assumed" not in self.how:
            shown = shown[:_LINES_SHOWN]
        lines = [f"Labels map to the model's classes {self.how}:"]
        for label in shown:
            index = self.classes[label]
            name = "" if self.names[index] in (label, str(index)) else f" {self.names[index]}"
            lines.append(
                f"  {label} -> {index}{name} ({counts[label]:,} {noun[:-1] if counts[label] == 1 else noun})"
            )
        return "\n".join(lines + [f"  and {len(counts) - len(shown):,} more"] * (len(counts) > len(shown)))


def map_labels(
    labels: Sequence[str],
    *,
    count: int,
    names: Sequence[str] | None = None,
    ids: Sequence[str] | None = None,
    given: Mapping[Any, str | int] | None = None,
    folders: bool = False,
    indices: bool = False,
) -> LabelMap:
    """Match by WordNet id, class name or index; or, with as many labels as classes, by their order.

    With ``indices``, the labels are no names.
    """
    known = _Classes(count, names, ids)
    spellings = sorted(set(labels))
    fixed = {_key(str(label)): known.resolve(target) for label, target in (given or {}).items()}
    if unused := fixed.keys() - map(_key, spellings):
        raise InputError(f"label_map= names {some(sorted(unused))}, but the labels are {some(spellings)}.")
    rest = [label for label in spellings if _key(label) not in fixed]
    named = {label: index for label in rest if not indices and (index := known.find(label)) is not None}
    numbered = {
        label: index for label in rest if (index := _integer(label)) is not None and 0 <= index < count
    }

    if ignored := [label for label in rest if is_ignored(label) and label not in named]:
        raise UnknownLabels(
            f"The label {ignored[0]} stands for none, as in torch's losses. Fill it in, or remove the sample.",
            ignored[0],
        )

    if len(named) == len(rest):
        found, how = named, "by name or WordNet id" if rest else "as given"
    elif len(numbered) == len(rest):
        found, how = numbered, "by index"
        if folders and len(rest) == count and [numbered[label] for label in rest] != list(range(count)):
            how += " (torchvision's ImageFolder would put '10' before '2'; for that, give the class names)"
    else:
        found, how = _in_order(spellings, folders)
        distinct = len(set(found.values()))
        if fixed or distinct != count or any(found[label] != index for label, index in named.items()):
            matched = max(named, numbered, key=len)
            raise known.no_match([label for label in rest if label not in matched], distinct)
    classes = found | {label: fixed[_key(label)] for label in spellings if _key(label) in fixed}
    from_data = {index: label for label, index in classes.items() if _integer(label) != index}
    return LabelMap(classes, tuple(names or (from_data.get(i, str(i)) for i in range(count))), how)


def find_class(text: str | int, names: Sequence[str]) -> int:
    """The class with this name or WordNet id, or else this index. An int, or "#7", is always an index."""
    if isinstance(text, str) and not text.isdecimal() and names.count(text) == 1:
        return names.index(text)
    return _Classes(len(names), names, None).resolve(text)


def class_index(text: str, names: Sequence[str]) -> int:
    """The same where the names may not be known, so that the library checks an index."""
    return int(text) if text.isdecimal() and text not in names else find_class(text, names)


def is_ignored(label: str) -> bool:
    return _integer(label) == IGNORED


def _in_order(spellings: list[str], folders: bool) -> tuple[dict[str, int], str]:
    """As ImageFolder and LabelEncoder number them, and how that is. Spellings of one label in cells are joined."""
    key: Callable[[str], Any] = str
    if not folders and all(_integer(label) is not None for label in spellings):
        key = _integer
    elif not folders and len(set(map(_key, spellings))) < len(spellings):
        key = _key
    order = sorted(set(map(key, spellings)))
    by_case = key is str and order != sorted(order, key=str.casefold)
    how = "in alphabetical order" + " with capitals first, as Python sorts" * by_case + ", which is assumed"
    indices = {each: index for index, each in enumerate(order)}
    return {label: indices[key(label)] for label in spellings}, how


def _integer(label: str) -> int | None:
    match = re.fullmatch(
        r"(?:label_|class_?)?([-+]?\d{1,9})(?:[.,]0+)?", label.strip().lower().replace("−", "-")
    )
    return int(match[1]) if match else None


def _key(label: str) -> str:
    if re.fullmatch(r"[-+]?\d{1,9}(\.0+)?", label.strip()):
        return str(_integer(label))
    return re.sub(r"[\s_]+|(?<=\w)-(?=\w)", " ", unicodedata.normalize("NFKC", label)).strip().casefold()


class _Classes:
    """Everything that the model's classes are called."""

    def __init__(self, count: int, names: Sequence[str] | None, ids: Sequence[str] | None) -> None:
        self.count = count
        if ids is None and count == 1000 and (names is None or names[0].startswith("tench")):
            ids = files(__package__).joinpath("imagenet_ids.txt").read_text().split()
        self.ids = {_key(name): index for index, name in enumerate(ids or ())}
        self.whole: dict[str, list[int]] = defaultdict(list)
        self.synonyms: dict[str, list[int]] = defaultdict(list)
        for index, name in enumerate(names or ()):
            self.whole[_key(name)].append(index)
            for synonym in {_key(part) for part in name.split(",")}:
                self.synonyms[synonym].append(index)
        self.names = names or ()

    def find(self, label: str) -> int | None:
        key = _key(label)
        for known in (key, key.partition(" ")[0]):  # also n02085620-Chihuahua
            if known in self.ids:
                return self.ids[known]
        found = self.whole.get(key) or self.synonyms.get(key, [])
        found = [index for index in found if self.names[index] == label] or found
        if len(found) > 1:
            raise InputError(
                f"{label!r} could be any of the classes {some(found)}. "
                f"Use its index, or for a label label_map={ {label: str(found[0])} }."
            )
        return next(iter(found), None)

    def resolve(self, target: str | int) -> int:
        index: int | None
        if not isinstance(target, str):
            index = int(target)
        elif self.names.count(target) == 1:
            index = self.names.index(target)
            if target.isdecimal() and index != int(target) < self.count:
                warn(f"{target!r} is taken as the name of class {index}. For the index, write '#{target}'.")
        elif target.removeprefix("#").isdecimal():
            index = int(target.removeprefix("#"))
        else:  # among tokens, " Mary" is no "Mary"
            spaced = target.startswith(" ") and any(name.startswith(" ") for name in self.names)
            index = None if spaced else self.find(target)
        if index is None or not 0 <= index < self.count:
            raise InputError(
                f"The model has no class {target!r}. Give a class name or an index below {self.count}."
            )
        return index

    def no_match(self, labels: list[str], distinct: int) -> InputError:
        nearest = difflib.get_close_matches(_key(labels[0]), self.synonyms, n=1)
        order = "their order contradicts the labels that do match"
        if distinct != self.count:
            order = f"there are {distinct} labels, so their order says nothing"
        return UnknownLabels(
            f"The labels {some(labels)} are not names, "
            f"WordNet ids or indices of the model's {self.count} classes, "
            f"and {order}. Map each, as in label_map={ {labels[0]: nearest[0] if nearest else 'INDEX'} }, "
            "or give the model's classes with class_names=.",
            labels[0],
        )
