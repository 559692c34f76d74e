from pathlib import Path
from typing import Any

import click

from effpath.cli import options
from effpath.cli.command import command
from effpath.core.messages import InputError, some


@command()
@click.argument("file", type=options.FILE)
@options.out("The .graphml, .gexf or .csv file to write.")
@click.option("--class", "group", metavar="CLASS", help="This class, by name or index.")
@click.option("--sample", metavar="ID", help="The sample with this id.")
@click.option(
    "--rank", type=options.COUNT, metavar="N", help="That sample's rank.  [default: the first stored]"
)
@click.option("--position", type=int, metavar="N", help="That sample's token, for a task on tokens.")
@click.option(
    "--level",
    type=click.Choice(["neuron", "channel", "layer"]),
    help="What a path's node is.  [default: channel; for relevance paths of samples, neuron]",
)
@click.option(
    "--top", type=options.COUNT, metavar="N", help="Of a circuit: its N strongest nodes.  [default: 40]"
)
@click.option(
    "--threshold", type=float, default=0, help="Leave out edges with a smaller contribution, count or effect."
)
@click.option(
    "--max-edges",
    type=options.COUNT,
    metavar="N",
    default=1_000_000,
    show_default=True,
    help="Refuse a larger graph.",
)
def export(
    file: Path,
    out: Path,
    if_exists: str,
    group: str | None,
    sample: str | None,
    rank: int | None,
    position: int | None,
    level: str | None,
    top: int | None,
    **graph_options: Any,
) -> dict[str, Any]:
    """Write one path or circuit as a graph: GraphML, GEXF or a CSV list of edges.

    \b
    Examples:
      effpath export classes.h5 --class bee --threshold 20 --out bee.gexf
      effpath export paths.h5 --sample 17 --level neuron --out edges.csv
      effpath export circuits.h5 --class bee --top 26 --out bee.graphml
    """
    import effpath
    from effpath.cli import choosing
    from effpath.cli.job import opened
    from effpath.cli.writing import GRAPH_SUFFIXES, write_graph

    if out.suffix.lower() not in GRAPH_SUFFIXES:
        raise InputError(
            f"The name of --out says the format, so it has to end in one of {some(GRAPH_SUFFIXES)}."
        )
    content = opened(file, "class_paths", "sample_paths", "recording", "circuits")
    if isinstance(content, effpath.ClassPaths | effpath.ClassCircuits):
        alone = sample is None and rank is None and position is None
        name, path = choosing.one_class(file, content, group if alone else None)
    else:
        name, path = choosing.one_sample(
            file, choosing.samples_of(file, content, rank), sample, group, position
        )
    is_circuit = isinstance(path, effpath.Circuit)
    if (level or rank) if is_circuit else top:
        raise InputError("--level and --rank are for paths, and --top is for circuits.")
    if is_circuit:
        graph = path.top(top or options.USUAL_NODES).to_networkx(**graph_options)
    else:
        by_neuron = isinstance(path, effpath.SamplePath) and path.layer_table.by_relevance
        graph = path.to_networkx(level=level or ("neuron" if by_neuron else "channel"), **graph_options)
    write_graph(graph, out, if_exists, name=name)
    return {"path": name, "nodes": len(graph), "edges": graph.number_of_edges(), "file": out}
