"""How large are some reports, and how soon can they be used in headless Chromium?

    python -m experiments.report_opening report.html ...

The first screen counts as usable once every script has run and a frame has been painted. CPU time is that of the
page's main thread. Each figure is the median of three visits.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import numpy as np

from experiments.browsing import chromium

_PAINTED = "new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"


def visit(browser: Any, file: Path) -> list[float]:
    """Seconds by the clock and of CPU, to the first screen and then to the last plot."""
    page = browser.new_page(offline=True, viewport={"width": 1280, "height": 900})
    page.set_default_timeout(180_000)
    session = page.context.new_cdp_session(page)
    session.send("Performance.enable", {"timeDomain": "threadTicks"})

    def so_far() -> list[float]:
        metrics = {each["name"]: each["value"] for each in session.send("Performance.getMetrics")["metrics"]}
        return [time.perf_counter() - start, metrics["TaskDuration"]]

    start = time.perf_counter()
    page.goto(file.resolve().as_uri(), wait_until="domcontentloaded")
    page.evaluate(_PAINTED)
    seconds = so_far()
    page.wait_for_selector("body[data-ready]")
    seconds += so_far()
    page.close()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reports", type=Path, nargs="+")
    files = parser.parse_args().reports
    with chromium() as browser:
        for file in files:
            seconds = np.median([visit(browser, file) for _ in range(3)], 0)
            times = "first screen {:.1f} s ({:.1f} s of CPU), every plot {:.1f} s ({:.1f} s of CPU)".format(*seconds)
            print(f"{file}: {file.stat().st_size / 1e6:.1f} MB, {times}")


if __name__ == "__main__":
    main()
