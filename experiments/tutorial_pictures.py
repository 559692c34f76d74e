"""Runs the Python of docs/tutorial.md on Tux Paint's photos, and takes the manual's pictures of the results."""

import argparse
import re
from contextlib import chdir
from pathlib import Path

from PIL import Image, ImageOps

from experiments.browsing import chromium

DOCS = Path(__file__).parents[1] / "docs"


def gather_photos(stamps: Path, folder: Path) -> None:
    """The cut-out animals, plants and food, each whole on a white square."""
    folder.mkdir(parents=True, exist_ok=True)
    for kind in ("animals", "plants", "food"):
        for file in sorted((stamps / kind).rglob("*.png")):
            if "cartoon" not in file.parts and "mirror" not in file.name:
                cut_out = Image.open(file).convert("RGBA")
                photo = Image.alpha_composite(Image.new("RGBA", cut_out.size, "white"), cut_out).convert(
                    "RGB"
                )
                ImageOps.pad(photo, (300, 300), color="white").save(folder / f"{file.stem}.jpg", quality=92)


def run_tutorial(folder: Path) -> None:
    blocks = re.findall(r"```python notest\n(.*?)```", (DOCS / "tutorial.md").read_text("utf-8"), re.DOTALL)
    for earlier in [*folder.glob("*.html"), *folder.glob("report_numbers/*")]:
        earlier.unlink()
    with chdir(folder):
        exec("\n".join(blocks), {})


def take_pictures(folder: Path) -> None:
    with chromium() as browser:
        page = browser.new_page(offline=True, viewport={"width": 1204, "height": 900})
        page.goto((folder / "hoverfly.html").as_uri())
        page.locator(".effpath").screenshot(path=DOCS / "tutorial/story.png")

        page.goto((folder / "report.html").as_uri())
        page.wait_for_selector("body[data-ready]", timeout=120_000)
        page.add_style_tag(content="nav { position: static }")
        page.locator('#strip a[title$=": hoverfly"]').click()
        page.locator("#story").screenshot(path=DOCS / "report.png")
        page.locator('#strip a[title$=": zebra"]').click()
        page.locator("#story .decider", has_text="layer4").first.click()
        page.locator("#units").screenshot(path=DOCS / "tutorial/unit.png")
        page.locator("#trust").screenshot(path=DOCS / "tutorial/trust.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stamps", type=Path, default=Path("/usr/share/tuxpaint/stamps"))
    parser.add_argument("--out", type=Path, required=True, help="a folder to work in")
    options = parser.parse_args()
    gather_photos(options.stamps, options.out / "photos")
    run_tutorial(options.out)
    take_pictures(options.out.resolve())
