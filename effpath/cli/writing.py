"""The commands' own files, which appear whole or not at all and keep the user's text as text."""

import io
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import networkx as nx
import pandas as pd
import safetensors.torch
import torch
from torch import nn

from effpath.core import spreadsheets
from effpath.store.files import Drafts, checked_destination, publish

GRAPH_SUFFIXES = (".graphml", ".gexf", ".csv")
_NOT_IN_XML = re.compile("[\x00-\x1f\ud800-\udfff\ufffe\uffff]")


def write_graph(graph: nx.DiGraph, file: Path, if_exists: str, *, name: str) -> None:
    """GraphML, GEXF or a CSV list of edges, as the file's suffix says."""
    graph.name = name
    if file.suffix.lower() == ".csv":
        rows = [_edge_row(graph, *edge) for edge in graph.edges(data=True)]
        write_table(pd.DataFrame(rows or {"source": [], "target": []}, dtype=object), file, if_exists)
        return
    write = nx.write_gexf if file.suffix.lower() == ".gexf" else nx.write_graphml
    with Drafts(if_exists) as drafts:
        write(_fit_for_xml(graph), drafts.binary(file))


def write_table(table: pd.DataFrame, file: Path | None, if_exists: str) -> None:
    """As CSV, if a file is named."""
    if file is not None:
        with Drafts(if_exists) as drafts:
            spreadsheets.write_csv(drafts.text(file), table.columns, table.itertuples(index=False, name=None))


def write_weights(model: nn.Module, file: Path, if_exists: str) -> None:
    """The state dict, as safetensors if the suffix says so."""
    state = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
    if file.suffix.lower() == ".safetensors":
        content = safetensors.torch.save({name: each.contiguous().clone() for name, each in state.items()})
    else:
        torch.save(state, buffer := io.BytesIO())  # torch would hide the cause of a failed write
        content = buffer.getvalue()
    with Drafts(if_exists) as drafts:
        drafts.binary(file).write(content)


def _edge_row(graph: nx.DiGraph, source: str, target: str, attributes: dict[str, Any]) -> dict[str, Any]:
    ends = {"source": source, "target": target}
    places = {
        f"{end}_{key}": graph.nodes[node][key]
        for end, node in ends.items()
        for key in ("layer", "position")
        if key in graph.nodes[node]
    }
    return ends | places | attributes


def _fit_for_xml(graph: nx.DiGraph) -> nx.DiGraph:
    """With each character that XML cannot hold written as its escape, so that names stay distinct."""
    graph = nx.relabel_nodes(graph, _escaped)
    for values in (graph.graph, *graph.nodes.values(), *graph.edges.values()):
        values.update({key: _escaped(value) for key, value in values.items()})
    return graph


def _escaped(value: Any) -> Any:
    return _NOT_IN_XML.sub(lambda found: ascii(found[0])[1:-1], value) if isinstance(value, str) else value


@contextmanager
def held_back(files: Sequence[Path], if_exists: str) -> Iterator[list[Path]]:
    """Names to write ``files`` under until the block has finished, so that a killed command can run again."""
    for file in files:
        checked_destination(file, if_exists)
    drafts = [file.with_name(f"{file.stem}.unfinished{file.suffix}") for file in files]
    yield drafts
    for draft, file in zip(drafts, files):
        publish(draft, file, if_exists)
