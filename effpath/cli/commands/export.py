from pathlib import Path
from typing import Any

import click

from effpath.cli import options
from effpath.cli.figures import show


@click.command()
@click.argument("file", type=options.FILE)
@options.out("The .graphml, .gexf or .csv file to write.")
@click.option("--class", "group", metavar="CLASS", help="This class, by name or index.")
@click.option("--sample", metavar="ID", help="Of sample paths or a recording: the sample with this id.")
@click.option(
    "--rank", type=options.COUNT, metavar="N", help="That sample's rank.  [default: the first stored]"
)
@click.option("--position", type=int, metavar="N", help="That sample's token, for a task on tokens.")
@click.option(
    "--level",
    type=click.Choice(["neuron", "channel", "layer"]),
    default="channel",
    show_default=True,
    help="What a node is.",
)
@click.option(
    "--threshold", type=float, default=0, help="Leave out edges with a smaller contribution or count."
)
@click.option(
    "--max-edges",
    type=options.COUNT,
    metavar="N",
    default=1_000_000,
    show_default=True,
    help="Refuse a larger graph.",
)
@options.as_json
def export(
    file: Path,
    out: Path,
    if_exists: str,
    group: str | None,
    sample: str | None,
    rank: int | None,
    position: int | None,
    as_json: bool,
    **graph_options: Any,
) -> None:
    """Write one path as a graph: GraphML, GEXF or a CSV list of edges.

    \b
    Examples:
      effpath export classes.h5 --class bee --threshold 20 --out bee.gexf
      effpath export paths.h5 --sample 17 --level neuron --out edges.csv
    """
    import effpath
    from effpath.cli import choosing
    from effpath.cli.messages import InputError, some
    from effpath.cli.stored import opened
    from effpath.cli.writing import GRAPH_SUFFIXES, write_graph
    from effpath.store.files import checked_destination

    if out.suffix.lower() not in GRAPH_SUFFIXES:
        raise InputError(
            f"The name of --out says the format, so it has to end in one of {some(GRAPH_SUFFIXES)}."
        )
    checked_destination(out, if_exists)
    content = opened(file, "class_paths", "sample_paths", "recording")
    if isinstance(content, effpath.ClassPaths):
        alone = sample is None and rank is None and position is None
        name, path = choosing.one_class(file, content, group if alone else None)
    else:
        paths = choosing.paths_of_rank(file, content, rank)
        name, path = choosing.one_sample(file, paths, sample, group, position)
    graph = path.to_networkx(**graph_options)
    write_graph(graph, out, if_exists, name=name)
    show({"path": name, "nodes": len(graph), "edges": graph.number_of_edges(), "file": out}, as_json)
