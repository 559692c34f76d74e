import pytest

from effpath.analysis.accuracy import near_chance
from effpath.core.messages import InputError
from effpath.sources.data.labels import map_labels

BIRDS = ("hen", "crane", "house finch, linnet", "crane", "Cardigan", "cardigan")
TEN_AND_UP = [str(index) for index in range(11)]


@pytest.mark.parametrize(
    ("labels", "model", "expected"),
    [
        (["n02219486", "n02206856", "n02085620-Chihuahua"], {"count": 1000}, [310, 309, 151]),
        (["n2", "n1"], {"count": 3, "ids": ("n2", "n0", "n1")}, [0, 2]),
        (["Linnet", "HEN", "house_finch", "cardigan"], {"count": 6, "names": BIRDS}, [2, 0, 2, 5]),
        (["cat", "dog"], {"count": 2, "names": ("dog", "cat")}, [1, 0]),
        (["1", "2"], {"count": 2, "names": ("1", "2")}, [0, 1]),
        (["309", "007", "1.0", "class_5"], {"count": 1000}, [309, 7, 1, 5]),
        (TEN_AND_UP, {"count": 11, "folders": True}, list(range(11))),
        (["b", "Z", "a"], {"count": 3, "folders": True}, [2, 0, 1]),
        (["pos", "Pos", "NEG", "neg"], {"count": 2}, [1, 1, 0, 0]),
        (["DoS", "normal", "U2R"], {"count": 3}, [0, 2, 1]),  # as LabelEncoder numbers them
        (["neg", "pos", "Pos"], {"count": 2}, [0, 1, 1]),
        (["1", "2"], {"count": 3, "names": ("1", "2", "3"), "indices": True}, [1, 2]),
        (["1", "-1"], {"count": 2}, [1, 0]),
        (["10", "9"], {"count": 2}, [1, 0]),
        (["cranes", "hen"], {"count": 6, "names": BIRDS, "given": {"Cranes": "3"}}, [3, 0]),
        (["1", "0"], {"count": 6, "names": BIRDS, "given": {"1": "hen", "0": "linnet"}}, [0, 2]),
    ],
)
def test_labels_find_the_model_s_classes(labels, model, expected):
    classes = map_labels(labels, **model).classes
    assert [classes[label] for label in labels] == expected


@pytest.mark.parametrize(
    ("labels", "model", "message"),
    [
        (["hens", "linnet"], {"count": 6, "names": BIRDS}, "there are 2 labels.*label_map={'hens': 'hen'}"),
        (["crane"], {"count": 6, "names": BIRDS}, "any of the classes 1, 3"),
        (["cat", "dgo"], {"count": 2, "names": ("dog", "cat")}, "'dgo' are not names.*contradicts"),
        (["0", "7"], {"count": 3}, "labels '7' are not"),
        (["n02206856"], {"count": 1000, "names": ["scene"] * 1000}, "not names"),
        (["a"], {"count": 3, "given": {"b": "0"}}, "names 'b'"),
        (["a"], {"count": 3, "given": {"a": "3"}}, "no class '3'"),
    ],
)
def test_labels_are_not_guessed(labels, model, message):
    with pytest.raises(InputError, match=message):
        map_labels(labels, **model)


def test_an_assumed_order_is_shown_whole_and_names_the_classes():
    labels = list("abcdefghijklmnopqrst")
    mapping = map_labels(labels, count=20, folders=True)
    assert mapping.names == tuple(labels)
    assert "assumed" in mapping.describe(labels)
    assert "t -> 19 (2 samples)" in mapping.describe([*labels, "t"])


def test_numbered_folders_mention_the_other_order():
    assert "ImageFolder" in map_labels(TEN_AND_UP, count=11, folders=True).how
    assert "ImageFolder" not in map_labels(TEN_AND_UP[:10], count=10, folders=True).how


@pytest.mark.parametrize(
    ("correct", "samples", "classes", "expected"),
    [(120, 1000, 10, True), (300, 1000, 10, False), (2, 400, 1000, True), (0, 3, 10, False)]
    + [(correct, 40, 2, correct < 30) for correct in (0, 23, 32)],
)
def test_near_chance(correct, samples, classes, expected):
    assert near_chance(correct, samples, classes) == expected
