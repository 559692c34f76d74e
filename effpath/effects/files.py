"""Circuits as the arrays of an HDF5 file, and back."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from effpath.effects.circuit_data import PORTS, CircuitData, CircuitSettings, Edges
from effpath.effects.reference import GroupMeans, Reference
from effpath.effects.units import NODE_KINDS, UnitLayer, Units
from effpath.store.files import FilePath, json_array, writing
from effpath.store.reading import Reader, require
from effpath.store.writer import Writer

_FACTS = (
    "score",
    "target",
    "against",
    "predicted",
    "label",
    "position",
    "id",
    "key",
    "samples",
    "chosen_from",
)


def save_circuits(
    members: Sequence[CircuitData], holds: str, groups: list[Any] | None, file: FilePath, if_exists: str
) -> None:
    """``holds`` is ``"one"``, ``"samples"`` or ``"groups"``. Neighbours that share their traits make one part."""
    parts = [list(part) for _, part in itertools.groupby(members, _traits)]
    references = list({id(r): r for part in parts if (r := part[0].settings.reference)}.values())
    with writing(file, "circuits", if_exists) as out:
        out["meta"] = json_array(
            {"holds": holds, "groups": groups, "parts": len(parts), "references": len(references)}
        )
        for number, reference in enumerate(references):
            write_reference(out.create_group(f"references/{number}"), reference)
        for number, part in enumerate(parts):
            _write_part(out.create_group(f"parts/{number}"), part, references)


def write_reference(out: Writer, reference: Reference) -> None:
    shapes = {name: each.shape for name, each in reference.means.items()}
    meta = {"shapes": shapes, "samples": reference.samples, "fingerprint": reference.fingerprint}
    counts = {name: len(each.keys) for name, each in reference.groups.items()}
    out["meta"] = json_array(meta | {"groups": counts, "by_position": reference.by_position})
    out["means"] = np.concatenate([each.reshape(-1) for each in reference.means.values()])
    if groups := reference.groups.values():
        out["group_keys"] = np.concatenate([each.keys for each in groups])
        out["group_means"] = np.concatenate([each.means.reshape(-1) for each in groups])


def _traits(circuit: CircuitData) -> tuple[Any, ...]:
    shapes = {name: each.shape for name, each in circuit.by_position.items()}
    edges = circuit.edges and circuit.edges.complete
    return circuit.units, circuit.settings, id(circuit.settings.reference), shapes, edges


def _write_part(out: Writer, part: Sequence[CircuitData], references: list[Reference]) -> None:
    first = part[0]
    reference = first.settings.reference
    facts = {name: [getattr(each, name) for each in part] for name in _FACTS}
    facts["chosen"] = [None if each.chosen is None else each.chosen.tolist() for each in part]
    out["meta"] = json_array(
        {
            "layers": [layer._asdict() for layer in first.units.all],
            "settings": vars(first.settings) | {"reference": reference and references.index(reference)},
            "by_position": list(first.by_position),
            "all_edges": first.edges and first.edges.complete,
            "circuits": facts,
        }
    )
    out["effects"] = np.stack([each.row for each in part])
    for number, name in enumerate(first.by_position):
        out[f"by_position/{number}"] = np.stack([each.by_position[name] for each in part])
    if edges := [each.edges for each in part if each.edges]:
        tables = {id(each.ends): each.ends for each in edges}
        starts = dict(zip(tables, np.cumsum([0, *map(len, tables.values())])))
        out["edges/ends"] = np.concatenate(list(tables.values()))
        out["edges/spans"] = np.array([(starts[id(each.ends)], len(each.ends)) for each in edges], np.int64)
        out["edges/effects"] = np.concatenate([each.effects for each in edges])


def read_circuits(source: Reader) -> tuple[list[CircuitData], str, Any]:
    """The members, ``holds`` and ``groups`` that ``save_circuits`` was given."""
    meta = source.json("meta")
    references = [read_reference(source, f"references/{n}/") for n in range(meta["references"])]
    members = [each for n in range(meta["parts"]) for each in _read_part(source, f"parts/{n}/", references)]
    return members, meta["holds"], meta["groups"]


def read_reference(source: Reader, group: str) -> Reference:
    meta = source.json(f"{group}meta")

    def arrays(name: str, shapes: dict[str, Any]) -> dict[str, Any]:
        flat = source.array(group + name) if shapes else np.empty(0)
        ends = np.cumsum([0, *map(np.prod, shapes.values())])
        require(flat.shape == (ends[-1],), "the reference's means do not fit its layers")
        return {layer: part.reshape(shapes[layer]) for layer, part in zip(shapes, np.split(flat, ends[1:-1]))}

    counts = meta.get("groups", {})
    keys = arrays("group_keys", {name: [count] for name, count in counts.items()})
    tables = arrays("group_means", {name: [count, *meta["shapes"][name]] for name, count in counts.items()})
    groups = {name: GroupMeans(keys[name], tables[name]) for name in counts}
    means = arrays("means", meta["shapes"])
    return Reference(means, meta["samples"], meta["fingerprint"], groups, meta.get("by_position", False))


def _read_part(source: Reader, group: str, references: list[Reference]) -> list[CircuitData]:
    meta, rows = source.json(f"{group}meta"), source.array(f"{group}effects")
    units, facts = Units(tuple(UnitLayer(**each) for each in meta["layers"])), meta["circuits"]
    require(
        all(each.size > 0 and each.node in (None, *NODE_KINDS) for each in units.all), "a layer is impossible"
    )
    require(rows.shape == (len(facts["id"]), units.starts[-1]), "the effects do not fit the layers")
    require(all(len(column) == len(rows) for column in facts.values()), "a column lacks some circuits")
    plain = meta["settings"]
    settings = replace(
        CircuitSettings(**plain),
        class_names=plain["class_names"] and tuple(plain["class_names"]),
        reference=None if plain["reference"] is None else references[plain["reference"]],
    )
    maps = {name: source.array(f"{group}by_position/{n}") for n, name in enumerate(meta["by_position"])}
    for name, each in maps.items():
        require(each.shape[:2] == (len(rows), units.named(name).size), f"layer {name!r} has the wrong shape")
    edges = _read_edges(source, group, units, meta["all_edges"]) if meta["all_edges"] is not None else None
    require(edges is None or len(edges) == len(rows), "some circuits lack their edges")
    chosen = [None if each is None else np.array(each, np.int64) for each in facts["chosen"]]
    require(
        all(((each >= 0) & (each < units.node_starts[-1])).all() for each in chosen if each is not None),
        "a chosen node is unknown",
    )
    return [
        CircuitData(
            units,
            row,
            settings,
            edges=edges[i] if edges else None,
            by_position={name: each[i] for name, each in maps.items()},
            chosen=chosen[i],
            **{name: facts[name][i] for name in _FACTS},
        )
        for i, row in enumerate(rows)
    ]


def _read_edges(source: Reader, group: str, units: Units, complete: bool) -> list[Edges]:
    ends, spans, effects = (source.array(f"{group}edges/{name}") for name in ("ends", "spans", "effects"))
    limits = (units.node_starts[-1], units.node_starts[-1] + 1, len(PORTS))
    require(ends.shape[1:] == (3,) and ((ends >= 0) & (ends < limits)).all(), "an edge joins unknown nodes")
    fits = spans.shape[1:] == (2,) and (spans >= 0).all() and (spans.sum(1) <= len(ends)).all()
    require(fits and effects.shape == (spans[:, 1].sum(),), "the edges' effects do not fit their ends")
    tables = {(start, count): ends[start : start + count] for start, count in spans.tolist()}
    rows = np.split(effects, spans[:-1, 1].cumsum())
    return [Edges(tables[start, count], row, complete) for (start, count), row in zip(spans.tolist(), rows)]
