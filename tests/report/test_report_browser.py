"""Reports in headless Chromium. Every test fails on a console error or a network request."""

import shutil
from itertools import product

import numpy as np
import pytest

import effpath
from tests.report.digits import LAYERS, SCRIPT, SHOWN, digits
from tests.report.unusual import UNUSUAL, many_classes

pytestmark = pytest.mark.slow
FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-first-run"]


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    assert program, "These tests need chromium on PATH."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=FLAGS)


@pytest.fixture
def visit(browser):
    page, problems, requests, files = browser.new_page(offline=True), [], [], []
    page.set_default_timeout(180_000)
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.on("pageerror", problems.append)
    page.on("request", lambda request: requests.append(request.url))

    def visit(file):
        files.append(file.as_uri())
        page.goto(file.as_uri())
        page.wait_for_selector("body[data-ready]")
        return page

    yield visit
    assert page.evaluate("window.ran") is None
    page.close()
    assert problems == []
    assert [url for url in requests if not url.startswith(("data:", "blob:"))] == files


def settle(page):
    """Wait until each plot shows what its controls ask for."""
    page.wait_for_function(
        """() => [...document.querySelectorAll(".plot")].every((plot) => plot.dataset.drawn ===
            plot.dataset.by.split(" ").map((id) => document.getElementById(id)?.value).join("|"))"""
    )


def choose(page, **values):
    for control, value in values.items():
        page.select_option(f"#{control.replace('_', '-')}", value)
    settle(page)


def work_every_list(page):
    """Make every choice. Gives, for each list, how many of its choices showed nothing new."""
    repeats = []
    for control in page.locator("select").all():
        section, seen = control.locator("xpath=ancestor::section"), []
        for index in reversed(range(control.locator("option").count())):
            control.select_option(index=index)
            settle(page)
            plots = section.evaluate("s => JSON.stringify([...s.querySelectorAll('.plot')].map(p => p.data))")
            seen.append((section.inner_text(), plots))
        repeats.append(len(seen) - len(set(seen)))
    return repeats


def heatmap(page):
    names, cells = page.locator("#plot-matrix").evaluate("plot => [plot.data[0].meta, plot.data[0].z]")
    return names, np.array(cells, float)


def test_every_control_works(visit, report):
    page = visit(report)
    assert page.locator(".plot .main-svg .cartesianlayer").count() == 10
    assert work_every_list(page) == [0] * 9

    page.locator(".card:visible").first.click()
    settle(page)
    chosen = page.input_value("#sample")
    assert "<i>207" in page.locator(".subject:visible").inner_text()
    page.get_by_label("Next sample").click()
    assert page.input_value("#sample") != chosen
    page.get_by_label("Previous sample").click()
    assert page.input_value("#sample") == chosen

    area = page.locator("#plot-overview .nsewdrag")
    box = area.bounding_box()
    area.click(position={"x": box["width"] / 2, "y": box["height"] * 3 / 8}, force=True)
    page.wait_for_selector('#plot-matrix[data-drawn="weight|1"]')

    for link in page.locator("nav a").all():
        link.click()
        assert page.locator("section:target").count() == 1
    page.locator("#plot-roc").hover()
    with page.expect_download() as download:
        page.locator("#plot-roc .modebar-btn").first.click()
    assert download.value.path().read_text("utf-8").startswith("<svg")


def test_the_matrix_shows_the_chosen_unit_and_layer(visit, report):
    page = visit(report)
    for unit, (value, layer) in product(
        ["synapse", "neuron"], [("all", None), ("0", LAYERS[0]), ("1", LAYERS[1])]
    ):
        choose(page, matrix_unit=unit, matrix_layer=value)
        names, cells = heatmap(page)
        order = list(map(SHOWN.index, names))
        expected = digits().classes.jaccard(unit=unit, layer=layer)[np.ix_(order, order)]
        np.fill_diagonal(expected, np.nan)
        np.testing.assert_allclose(cells, expected, atol=1e-4)
        assert page.locator("#most-alike td").nth(1).inner_text() == f"{np.nanmax(expected):.3f}"


def test_names_are_text_in_ticks_legends_and_hovers(visit, report):
    page = visit(report)
    assert page.title() == SCRIPT
    ticks = page.locator("#plot-matrix .ytick").all_text_contents()
    assert sorted(ticks) == sorted([SCRIPT[:25] + "…", *SHOWN[1:]])
    assert page.locator("#plot-similarity .legendtext").all_text_contents() == ["@clean", "<u>noisy"]
    row = heatmap(page)[0].index("<b>$x$</b>")
    area = page.locator("#plot-matrix .nsewdrag").first
    box = area.bounding_box()
    area.hover(
        position={"x": box["width"] * ((row + 1) % 5 + 0.5) / 5, "y": box["height"] * (row + 0.5) / 5},
        force=True,
    )
    assert page.locator("#plot-matrix .hovertext").text_content().startswith("<b>$x$</b> and ")


@pytest.mark.parametrize("case", UNUSUAL)
def test_reports_that_lack_something_still_work(case, visit, tmp_path):
    effpath.write_report(out=tmp_path / "r.html", **case()[0])
    assert work_every_list(visit(tmp_path / "r.html"))


def test_a_thousand_classes_stay_under_15_mb(visit, tmp_path):
    given = many_classes(1000)
    effpath.write_report(out=tmp_path / "r.html", **given)
    assert (tmp_path / "r.html").stat().st_size < 15e6
    page = visit(tmp_path / "r.html")
    names, cells = heatmap(page)
    order = list(map(int, names))
    expected = given["classes"].jaccard()[np.ix_(order, order)]
    np.fill_diagonal(expected, np.nan)
    assert cells.shape == (1000, 1000)
    np.testing.assert_allclose(cells, expected, atol=1 / 500)
    choose(page, matrix_layer="1")
    assert f"except for the {len(heatmap(page)[0])} classes" in page.inner_text("#left-out")
