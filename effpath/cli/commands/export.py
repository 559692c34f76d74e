from pathlib import Path
from typing import Any

import click

from effpath.cli import options
from effpath.cli.figures import show


@click.command()
@click.argument("file", type=options.FILE)
@options.out("The .graphml, .gexf or .csv file to write.")
@click.option("--class", "group", metavar="CLASS", help="Of class paths: this class, by name or index.")
@click.option("--sample", metavar="ID", help="Of sample paths or a recording: the sample with this id.")
@click.option(
    "--rank", type=options.COUNT, metavar="N", help="That sample's rank.  [default: the first stored]"
)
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
    from effpath.cli.data.labels import find_class
    from effpath.cli.messages import InputError, some
    from effpath.cli.stored import of_rank, opened, ranks_of
    from effpath.cli.writing import GRAPH_SUFFIXES, write_graph
    from effpath.store.files import checked_destination

    if out.suffix.lower() not in GRAPH_SUFFIXES:
        raise InputError(
            f"The name of --out says the format, so it has to end in one of {some(GRAPH_SUFFIXES)}."
        )
    checked_destination(out, if_exists)
    content = opened(file, "class_paths", "sample_paths", "recording")
    if isinstance(content, effpath.ClassPaths):
        counted = [name for name, count in zip(content.names, content.samples) if count]
        if group is None or sample or rank:
            raise InputError(f"{file} holds class paths. Choose one with --class alone: {some(counted)}.")
        key = (
            int(group)
            if group.isdecimal() and int(group) in list(content)
            else list(content)[find_class(group, content.names)]
        )
        path: Any = content[key]
        if not path.samples:
            raise InputError(
                f"No sample was counted for class {path.name!r}. These have a path: {some(counted)}."
            )
        name = path.name
    else:
        if isinstance(content, effpath.SamplePaths):
            paths = of_rank(content, rank or ranks_of(content)[0])
            if not len(paths):
                raise InputError(f"{file} has no paths of rank {rank}. Extract with --rank {rank}.")
        else:
            paths = (
                content.paths
                if rank in (None, 1)
                else effpath.extract(content, rank=rank, select=content.paths[0].select)
            )
        ids = list(map(str, paths.ids))
        name = ids[0] if sample is None and len(ids) == 1 else sample
        if group or name not in ids:
            raise InputError(f"{file} holds sample paths. Choose one with --sample: {some(ids)}.")
        path = paths[ids.index(name)]
    graph = path.to_networkx(**graph_options)
    write_graph(graph, out, if_exists, name=name)
    show({"path": name, "nodes": len(graph), "edges": graph.number_of_edges(), "file": out}, as_json)
