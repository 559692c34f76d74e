"""The size of a report's page, and how soon it can be used in headless Chromium."""

import argparse
from pathlib import Path
from statistics import median

from experiments.browsing import chromium

# Notes when the first screen has been painted with its story, and the longest that a click would wait after that.
_WATCH = """
window.marks = { longest: 0 };
const look = () => document.querySelector(".verdict") ? requestAnimationFrame(() => marks.first = performance.now())
    : requestAnimationFrame(look);
look();
new PerformanceObserver((tasks) => {
    const later = tasks.getEntries().filter((task) => task.startTime + task.duration > marks.first);
    marks.longest = Math.max(marks.longest, ...later.map((task) => task.duration));
}).observe({ entryTypes: ["longtask"] });
"""


def measure(browser, file: Path) -> tuple[float, ...]:
    page = browser.new_page(offline=True, viewport={"width": 1280, "height": 900})
    page.add_init_script(_WATCH)
    page.goto(file.resolve().as_uri(), timeout=120_000)
    page.wait_for_selector("body[data-ready]", timeout=120_000)
    times = page.evaluate("[marks.first, marks.longest, performance.now()]")
    page.close()
    return tuple(each / 1000 for each in times)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pages", type=Path, nargs="+", help="reports that were written with sample paths")
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args()
    print("| Page | Size | First screen | Longest pause after it | Every plot drawn |\n|---|---|---|---|---|")
    with chromium() as browser:
        for file in options.pages:
            runs = [measure(browser, file) for _ in range(options.runs)]
            times = " | ".join(f"{median(each):.1f} s" for each in zip(*runs))
            print(f"| {file.name} | {file.stat().st_size / 1e6:.1f} MB | {times} |")
