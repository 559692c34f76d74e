"""Graph and CSV files, which appear whole or not at all and keep the user's text as text."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import networkx as nx

from effpath.core import spreadsheets
from effpath.store.files import checked_destination, publish

GRAPH_SUFFIXES = (".graphml", ".gexf", ".csv")


def write_graph(graph: nx.DiGraph, file: Path, if_exists: str, *, name: str) -> None:
    """GraphML, GEXF or a CSV list of edges, as the file's suffix says."""
    graph.name = re.sub("[\x00-\x1f\ud800-\udfff\ufffe\uffff]", " ", name)  # XML cannot hold these
    if file.suffix.lower() == ".csv":
        rows = [_edge_row(graph, *edge) for edge in graph.edges(data=True)]
        write_csv(rows, ["source", "target", *(key for row in rows for key in row)], file, if_exists)
        return
    with _draft(file, if_exists) as draft:
        (nx.write_gexf if file.suffix.lower() == ".gexf" else nx.write_graphml)(graph, draft)


def write_csv(rows: Iterable[Mapping[str, Any]], columns: Iterable[str], file: Path, if_exists: str) -> None:
    with _draft(file, if_exists) as draft, draft.open("w", encoding="utf-8", newline="") as stream:
        header = list(dict.fromkeys(columns))
        spreadsheets.write_csv(stream, header, ([row.get(name) for name in header] for row in rows))


def _edge_row(graph: nx.DiGraph, source: str, target: str, attributes: dict[str, Any]) -> dict[str, Any]:
    ends = {"source": source, "target": target}
    places = {
        f"{end}_{key}": graph.nodes[node][key] for end, node in ends.items() for key in ("layer", "position")
    }
    return ends | places | attributes


@contextmanager
def _draft(file: Path, if_exists: str) -> Iterator[Path]:
    path = checked_destination(file, if_exists)
    with TemporaryDirectory(dir=path.parent, prefix=f"{path.name}.") as folder:
        yield (draft := Path(folder, "draft"))
        publish(draft, path, if_exists)
