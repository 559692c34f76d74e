"""Means, similarity, tables, graphs and files of circuits."""

import io
import pickle

import h5py
import networkx as nx
import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist

import effpath
from tests.effects.models import convnet, images, tokens, transformer
from tests.store.full_disk import failing_at_each_write


@pytest.fixture
def found():
    found = effpath.circuits(
        transformer(), tokens(5), reference=tokens(), target=[0, 1, 0, 2, 1], by_position="*.q"
    )
    return found.annotate(labels=[1, 1, 0, 0, 0], ids=["a", "b<", 3, "é", "e"], class_names=list("vwxyz"))


def test_means_by_group_and_of_means(found):
    classes = found.mean("target")
    assert (
        classes.names == ["v", "w", "x"]
        and classes["w"] is classes[1]
        and classes.samples.tolist() == [2, 2, 1]
    )
    np.testing.assert_allclose(classes[1].array, found.array[[1, 4]].mean(0))
    np.testing.assert_allclose(
        classes[1].edges.effects, (found[1].edges.effects + found[4].edges.effects) / 2
    )
    np.testing.assert_allclose(effpath.Circuits(classes.values()).mean().heads(), found.heads().mean(0))
    assert (classes[1].target, classes[1].label, found.mean().target) == (1, None, None)
    assert list(found.mean(["p", "q", "p", "p", "q"])) == ["p", "q"]
    assert list(found.mean(found.targets == 0)) == [False, True]
    with pytest.raises(ValueError, match="2 groups for 5"):
        found.mean([0, 1])
    with pytest.raises(effpath.MismatchError, match="model weights"):
        (found + effpath.circuits(transformer(), tokens())).mean()


@pytest.mark.parametrize("options", [{"steps": 2}, {"layers": "first"}])
def test_circuits_made_in_different_ways_have_no_mean(options):
    model, x = convnet(), images()
    with pytest.raises(effpath.MismatchError, match=f"differ in .*{next(iter(options))}"):
        (effpath.circuits(model, x) + effpath.circuits(model, x, **options)).mean()


def test_similarity_is_the_cosine(found):
    classes, layer = found.mean("label"), "blocks.1.mlp.0"
    np.testing.assert_allclose(found.similarity(classes), 1 - cdist(found.array, classes.array, "cosine"))
    expected = 1 - cdist(found.effects(layer), found.effects(layer), "cosine")
    np.testing.assert_allclose(found.similarity(layer=layer), expected)
    assert found[0].similarity(found[3], layer=layer) == pytest.approx(expected[0, 3])
    with pytest.raises(effpath.MismatchError, match="share no layer"):
        found.similarity(effpath.circuits(convnet(), images()))


def test_top_tables_and_graphs(found):
    circuit = found[2]
    nodes = pd.DataFrame(circuit.table()).set_index("node")
    assert nodes.effect["blocks.0.mlp"] == pytest.approx(circuit.effects("blocks.0.mlp.2").sum())
    top = circuit.top(4)
    assert top.nodes == nodes.effect.abs().nlargest(4).index.tolist()
    graph = top.to_networkx()
    assert nx.utils.graphs_equal(graph, circuit.to_networkx().subgraph([*top.nodes, "score"]).copy())
    assert nx.is_directed_acyclic_graph(graph) and graph.nodes["score"]["effect"] == circuit.score
    nx.write_graphml(graph, io.BytesIO())
    units = pd.DataFrame(found.table("units")).query("id == 3 and kind == 'head'")
    np.testing.assert_array_equal(units.effect, circuit.heads().ravel())
    assert len(pd.DataFrame(found.mean("label").table("edges"))) == 2 * 110
    assert all("first-order" in str(each) for each in (found, circuit, found.mean("label"), graph.graph))
    with pytest.raises(ValueError, match="no node of kind 'channel'"):
        circuit.top(3, kind="channel")


def test_units_name_the_parameters_that_make_them(found):
    named = {layer.name: layer[-3:] for layer in found.units}
    assert named["blocks.0.mlp.0"] == ("blocks.0.mlp.0.weight", 0, "blocks.0.mlp.0.bias")
    assert named["blocks.1.attention.scaled_dot_product_attention"] == (
        "blocks.1.attention.o.weight",
        1,
        None,
    )


def test_files_give_back_what_was_saved(found, tmp_path):
    mixed = found[[4, 0]] + effpath.circuits(convnet(), images(), edges=5) + [found[1].top(2, kind="head")]
    for number, result in enumerate((mixed, found.mean("label"), found.mean().top(3))):
        result.save(tmp_path / f"{number}.h5")
        for loaded in (effpath.load(tmp_path / f"{number}.h5"), pickle.loads(pickle.dumps(result))):
            assert loaded == result and loaded != found and repr(loaded) == repr(result)
            for one, other in zip(
                *(getattr(each, "members", [each]) for each in (loaded, result)), strict=True
            ):
                np.testing.assert_equal(vars(one), vars(other))
    np.testing.assert_equal(vars(effpath.load(tmp_path / "1.h5").reference), vars(found.reference))


@pytest.mark.parametrize("name", ["effects", "edges/ends", "edges/spans", "by_position/0"])
def test_a_damaged_file_is_refused(found, tmp_path, name):
    found.save(tmp_path / "a.h5")
    with h5py.File(tmp_path / "a.h5", "r+") as file:
        content = file.pop(f"parts/0/{name}")[()]
        file[f"parts/0/{name}"] = content + 99 if name.startswith("edges") else content[:, 1:]
    with pytest.raises(effpath.FileFormatError):
        effpath.load(tmp_path / "a.h5")


def test_a_full_disk_leaves_no_file(tmp_path):
    circuit = effpath.circuits(convnet(), images(1), edges=False)[0]
    left = [
        list(tmp_path.iterdir())
        for _ in failing_at_each_write(lambda: circuit.save(tmp_path / "a.h5"), tmp_path)
    ]
    assert left and not any(left)
