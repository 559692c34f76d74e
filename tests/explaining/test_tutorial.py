"""The tutorial on transformers runs on the pretrained models, and finds what it says."""

import re
from pathlib import Path

import pytest
from PIL import Image
from sklearn.datasets import load_sample_image

PAGE = Path(__file__).parents[2] / "docs" / "transformers.md"


@pytest.mark.slow
@pytest.mark.usefixtures("scratch_folder")
def test_the_tutorial():
    Image.fromarray(load_sample_image("flower.jpg")).save("photo.jpg")
    found = {}
    for block in re.findall(r"^```py\n(.*?)^```", PAGE.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE):
        exec(block, found)

    path, verdict = found["path"], found["why"].verdict
    assert path.tokens[path.input_effects().argmax()] == " France" and path.score == pytest.approx(
        8.5, abs=0.1
    )
    assert found["about"]["model.layers.13.mlp.mul", 1033].fires_on[:2] == [" France", " Paris"]
    assert "are needed" in verdict and "not enough" in verdict
    assert (found["steered"], found["model"].generate(found["prompt"], 1)) == (" Rome", " Paris")
    assert found["whole"].score < 0 and len(found["reply"].paths) == len(found["answer"].tokens) + 1
    assert "Haus" in "".join(found["translated"].answers[0].tokens)
    assert found["last"].tokens[found["source"].argmax()] == " red"
    words = found["words"]
    assert (max(words, key=words.get), min(words, key=words.get)) == ("superb", "awful")
    assert found["where"].shape == (224, 224) and abs(found["where"]).sum() == pytest.approx(1)
    assert found["where"][56:168, 56:168].sum() > found["where"].sum() / 2 > 0  # the flower is in the middle
    assert found["where"][56:168, 56:168].sum() > 0.5  # the flower
