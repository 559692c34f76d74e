"""Runs the Python of docs/tutorial.md on public-domain drawings, and takes the manual's pictures of the results."""

import argparse
import re
from contextlib import chdir
from pathlib import Path

from PIL import Image, ImageOps

from experiments.browsing import chromium

DOCS = Path(__file__).parents[1] / "docs"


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


def run_tutorial(folder: Path) -> None:
    blocks = re.findall(r"```python notest\n(.*?)```", (DOCS / "tutorial.md").read_text("utf-8"), re.DOTALL)
    for earlier in [*folder.glob("*.html"), *folder.glob("report_numbers/*")]:
        earlier.unlink()
    with chdir(folder):
        exec("\n".join(blocks), {})


def take_pictures(folder: Path) -> None:
    with chromium() as browser:
        page = browser.new_page(offline=True, viewport={"width": 1204, "height": 900})
        page.set_default_timeout(120_000)
        page.goto((folder / "ant.html").as_uri())
        page.locator(".effpath").screenshot(path=DOCS / "tutorial/story.png")

        page.goto((folder / "report.html").as_uri())
        page.wait_for_selector("body[data-ready]")
        page.add_style_tag(content="nav { position: static }")
        page.locator('#strip a[title$=": emperor_penguin_ralf_ste_01"]').click()
        page.locator("#story").screenshot(path=DOCS / "report.png")
        page.locator("#story .decider", has_text="layer4.0.conv1").first.click()
        page.locator("#units").screenshot(path=DOCS / "tutorial/unit.png")
        page.locator("#trust").screenshot(path=DOCS / "tutorial/trust.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--drawings", type=Path, default=Path("/usr/share/openclipart/png/animals"))
    parser.add_argument("--out", type=Path, required=True, help="a folder to work in")
    options = parser.parse_args()
    gather(options.drawings, options.out / "pictures")
    run_tutorial(options.out)
    take_pictures(options.out.resolve())
