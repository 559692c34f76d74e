"""Takes the manual's pictures: of ResNet-18 on public-domain drawings, and of SmolLM2 on a prompt."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from PIL import Image, ImageOps

import effpath
from experiments.browsing import chromium

DOCS = Path(__file__).parents[1] / "docs"
LANGUAGE_MODEL = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"


def gather(drawings: Path, folder: Path) -> None:
    """Each drawing whole on a white square. Icons and posters are left out."""
    folder.mkdir(parents=True, exist_ok=True)
    for file in sorted(each for each in drawings.rglob("*.png") if not each.is_symlink()):
        with Image.open(file) as opened:
            if min(opened.size) < 100 or max(opened.size) > 3000:
                continue
            drawing = opened.convert("RGBA")
        drawing.thumbnail((448, 448))
        flat = Image.alpha_composite(Image.new("RGBA", drawing.size, "white"), drawing).convert("RGB")
        ImageOps.pad(flat, (224, 224), color="white").save(folder / f"{file.stem}.jpg", quality=92)


def write_pages(folder: Path) -> None:
    """Write one drawing's story and a report on sixteen, and print what patching that story's channels does."""
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    names = list(timm.data.ImageNetInfo().label_descriptions())
    files = sorted((folder / "pictures").glob("*.jpg"))
    ids = [file.stem for file in files]
    pictures = np.stack([np.asarray(Image.open(file)) for file in files])
    mean, std = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
    x = ((torch.tensor(pictures) / 255 - mean) / std).permute(0, 3, 1, 2)
    with torch.no_grad():
        confidence, labels = torch.cat([model(part) for part in x.split(16)]).softmax(1).max(1)

    # Wide paths, so that so few pictures still give most channels some examples.
    method: dict[str, Any] = {"against": "rest", "theta": 0.8}
    options: dict[str, Any] = {"reference": x[::8], "by_position": True, "edges": False, "class_names": names}
    parts = [slice(first, first + 16) for first in range(0, len(x), 16)]
    loader = [(x[p], labels[p], {"ids": ids[p], "thumbnails": pictures[p]}) for p in parts]
    classes = effpath.profile(model, loader, **method, units=["channel"], class_names=names)

    one, ant, spider = [ids.index("ant")], 310, 75
    path, opposite = (
        effpath.extract(model, x[one], target=ant, against=spider, theta=0.8, direction=direction).annotate(
            thumbnails=pictures[one]
        )[0]
        for direction in (1, -1)
    )
    circuit = effpath.circuits(model, x[one], target=ant, against=spider, **options)[0]
    effpath.show(path, circuit=circuit, opposite=opposite, classes=classes).save(
        folder / "ant.html", if_exists="replace"
    )
    for units in ({"layer4.1.conv1": [441], "layer4.0.conv2": [469]}, {"conv1": [8]}):
        scores = effpath.patch(model, x[one], units, reference=x[::8])[0]
        print(f"Without {units}, the lead of {path.score:.2f} is {scores[ant] - scores[spider]:.2f}")

    rows = confidence.topk(16).indices.tolist()
    paths = effpath.extract(model, x[rows], **method)
    found = effpath.circuits(model, x[rows], **options)
    effpath.write_report(
        classes,
        folder / "report.html",
        paths=paths.annotate(ids=[ids[row] for row in rows], thumbnails=pictures[rows]),
        opposite=effpath.extract(model, x[rows], **method, direction=-1),
        circuits=found,
        title="ResNet-18 on drawings of animals",
        if_exists="replace",
    )


def take_pictures(folder: Path) -> None:
    with chromium() as browser:
        page = browser.new_page(offline=True, viewport={"width": 1204, "height": 900})
        page.set_default_timeout(120_000)
        page.goto((folder / "ant.html").as_uri())
        page.locator(".effpath").screenshot(path=DOCS / "story.png")

        page.goto((folder / "report.html").as_uri())
        page.wait_for_selector("body[data-ready]")
        page.add_style_tag(content="nav { position: static }")
        page.locator('#strip a[title$=": emperor_penguin_ralf_ste_01"]').click()
        page.locator("#story").screenshot(path=DOCS / "report.png")
        page.locator("#story .decider", has_text="layer4.0.conv1").first.click()
        page.locator("#units").screenshot(path=DOCS / "unit.png")


def take_prompt_pictures(file: Path) -> None:
    with chromium() as browser:
        page = browser.new_page(offline=True, viewport={"width": 1204, "height": 900})
        page.goto(file.as_uri())
        page.add_style_tag(
            content="nav { position: static } [data-name=neurons], [data-name=steering] { display: none }"
        )
        page.locator("#story").screenshot(path=DOCS / "prompt.png")
        page.locator("#trust").screenshot(path=DOCS / "trust.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--drawings", type=Path, default=Path("/usr/share/openclipart/png/animals"))
    parser.add_argument("--out", type=Path, required=True, help="a folder to work in")
    options = parser.parse_args()
    gather(options.drawings, options.out / "pictures")
    write_pages(options.out)
    take_pictures(options.out.resolve())
    why = effpath.explain(LANGUAGE_MODEL, "The capital of France is", target=" Paris", against=" Rome")
    why.save(options.out / "prompt.html", if_exists="replace")
    take_prompt_pictures(options.out.resolve() / "prompt.html")
