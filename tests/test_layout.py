"""Each package imports only those below it, and uses no other package's private names."""

import ast
from pathlib import Path

import networkx as nx
import pytest

ROOT = Path(__file__).parents[1]
TOP_TO_BOTTOM = [
    "__main__", "cli", "explaining", "report", "sources", "loading", "analysis", "profiling", "extraction",
    "relevance", "effects", "recording",
    "walk", "capture", "paths", "store", "trace", "kernels", "core",
]  # fmt: skip
SOURCES = sorted(set((ROOT / "effpath").rglob("*.py")) - {ROOT / "effpath" / "__init__.py"})


def package_of(file):
    return file.relative_to(ROOT / "effpath").parts[0].removesuffix(".py")


def nodes(file):
    return ast.walk(ast.parse(file.read_text(encoding="utf-8")))


def imported(tree_nodes):
    """Every dotted name that is imported, inside functions and for type checking too."""
    for node in tree_nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{'.' * node.level}{node.module}.{alias.name}" for alias in node.names)


def upward(package, names):
    """The public names count as lying just below the command line. Relative imports would evade the check."""
    below = TOP_TO_BOTTOM[TOP_TO_BOTTOM.index(package) :]
    for name in names:
        first, second, *_ = *name.split("."), ""
        if not first or (first == "effpath" and second not in (*below, "__version__") and package != "cli"):
            yield name


def test_no_import_leads_upward():
    found = {str(file): list(upward(package_of(file), imported(nodes(file)))) for file in SOURCES}
    assert {file: names for file, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "line",
    [
        "from effpath.walk.plan import Plan",
        "import effpath",
        "from effpath import load",
        "from .. import walk",
    ],
)
def test_the_check_sees_an_import_inside_a_function(line):
    assert list(upward("paths", imported(ast.walk(ast.parse(f"def later():\n    {line}")))))


def test_no_files_import_each_other_in_a_circle():
    files = {
        ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): file
        for file in SOURCES
    }
    graph = nx.DiGraph(
        (module, name if name in files else name.rpartition(".")[0])
        for module, file in files.items()
        for name in imported(nodes(file))
    )
    assert graph.has_edge("effpath.paths.base", "effpath.paths.graphs")  # imported inside a function
    assert [circle for circle in nx.strongly_connected_components(graph) if len(circle) > 1] == []


def private_names(file):
    """The private names that a file defines, and those that it reads from something other than itself."""
    defined, read = set(), set()
    for node in nodes(file):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            defined.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            defined.add(node.id)
        elif isinstance(node, ast.Attribute):
            own = isinstance(node.value, ast.Name) and node.value.id == "self"
            (defined if own else read).add(node.attr)
        elif isinstance(node, ast.ImportFrom):
            read.update(alias.name for alias in node.names)
    return (
        {name for name in names if name[0] == "_" and not name.endswith("__")} for names in (defined, read)
    )


def test_no_package_reads_the_private_names_of_another():
    defined, read = {}, {}
    for file in SOURCES:
        for table, names in zip((defined, read), private_names(file)):
            table.setdefault(package_of(file), set()).update(names)
    of_libraries = {"_replace", "_fields", "_asdict", "_version", "_parameters"}
    ours = set().union(*defined.values()) - of_libraries
    foreign = {package: (names & ours) - defined[package] for package, names in read.items()}
    assert {package: names for package, names in foreign.items() if names} == {}


def test_experiments_import_nothing_from_the_tests():
    names = [name for file in (ROOT / "experiments").rglob("*.py") for name in imported(nodes(file))]
    assert "effpath" in names
    assert [name for name in names if name.split(".")[0] == "tests"] == []
