"""Reports in headless Chromium. Every test fails on a console error or a network request."""

from itertools import product
from xml.etree import ElementTree

import numpy as np
import pytest

import effpath
from effpath.report.page import render
from effpath.report.relevance_stories import drawn_tables
from effpath.report.write import save
from tests.report.digits import LAYERS, MISLABELLED, SCRIPT, SHOWN, digits
from tests.report.tiny_transformer import answered, heads_that_differ
from tests.report.unusual import UNUSUAL, many_classes, sentences_of_any_length_and_an_empty_layer

pytestmark = pytest.mark.slow
SVG = "{http://www.w3.org/2000/svg}"


@pytest.fixture(scope="module")
def browser():
    from experiments.browsing import chromium

    with chromium() as browser:
        yield browser


@pytest.fixture
def visit(browser):
    pages, problems, requests, files = [], [], [], set()

    def visit(file, address="", *, plots=True, **options):
        pages.append(page := browser.new_page(offline=True, **options))
        page.set_default_timeout(180_000)
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda request: requests.append(request.url))
        files.add(file.as_uri())
        page.goto(file.as_uri() + address)
        if plots:
            page.wait_for_selector("body[data-ready]")
        return page

    yield visit
    for page in pages:
        assert page.evaluate("window.ran") is None
        page.close()
    assert problems == []
    assert {url.partition("#")[0] for url in requests if not url.startswith(("data:", "blob:"))} == files


def settle(page):
    """Wait until each plot shows what its controls ask for."""
    page.wait_for_function("plots.every((plot) => plot.dataset.drawn === keyOf(plot))")


def choose(page, **values):
    for control, value in values.items():
        page.select_option(f"#{control.replace('_', '-')}", value)
    settle(page)


def work_every_list(page, most=3):
    """Make the first few choices of each. Gives the lists of which some choice showed nothing new."""
    return page.evaluate(
        """async (most) => {
            const repeating = [];
            for (const control of all("select")) {
                const section = control.closest("section"), seen = new Set(), count = Math.min(most, control.length);
                for (let index = count - 1; index >= 0; index--) {
                    control.selectedIndex = index;
                    control.dispatchEvent(new Event("change"));
                    while (drawing) await new Promise((resolve) => setTimeout(resolve, 5));
                    seen.add(section.innerText + JSON.stringify(all(".plot", section).map((plot) => plot.data)));
                }
                if (seen.size < count) repeating.push(control.id);
            }
            return repeating;
        }""",
        most,
    )


def heatmap(page):
    names, cells = page.locator("#plot-matrix").evaluate("plot => [plot.data[0].meta, plot.data[0].z]")
    return names, np.array(cells, float)


def top_of(page, selector):
    return page.locator(selector).bounding_box()["y"]


def test_every_control_works_and_names_stay_text(visit, report):
    page = visit(report)
    assert page.locator(".plot .main-svg .cartesianlayer").count() == 11
    assert set(work_every_list(page)) <= {"unit-class", "graph"}  # two classes may rank a small layer alike

    area = page.locator("#plot-overview .nsewdrag")
    box = area.bounding_box()
    area.click(position={"x": box["width"] / 2, "y": box["height"] * 3 / 8}, force=True)
    page.wait_for_selector('#plot-matrix[data-drawn="weight|1|fitted"]')
    assert "matrix-unit=weight&matrix-layer=1" in page.url

    assert page.title() == SCRIPT
    ticks = page.locator("#plot-matrix .ytick").all_text_contents()
    assert sorted(ticks) == sorted([SCRIPT[:25] + "…", *SHOWN[1:]])
    legend = page.locator("#plot-similarity .legendtext").all_text_contents()
    assert legend == ["@clean (20 samples)", "<u>noisy (16 samples)"]
    row = heatmap(page)[0].index("<b>$x$</b>")
    area = page.locator("#plot-matrix .nsewdrag").first
    box = area.bounding_box()
    area.hover(
        position={"x": box["width"] * ((row + 1) % 5 + 0.5) / 5, "y": box["height"] * (row + 0.5) / 5},
        force=True,
    )
    assert page.locator("#plot-matrix .hovertext").text_content().startswith("<b>$x$</b> and ")

    page.locator("#plot-similarity .nsewdrag").hover(force=True)
    hover = " ".join(page.locator("#plot-similarity .hovertext").all_text_contents())
    assert "5th to 95th percentile" in hover
    assert "max" not in hover

    for unit, (value, layer) in product(["synapse", "neuron"], [("all", None), ("1", LAYERS[1])]):
        choose(page, matrix_unit=unit, matrix_layer=value)
        names, cells = heatmap(page)
        order = list(map(SHOWN.index, names))
        expected = digits().classes.jaccard(unit=unit, layer=layer)[np.ix_(order, order)]
        np.fill_diagonal(expected, np.nan)
        np.testing.assert_allclose(cells, expected, atol=1e-4)
        assert page.locator("#most-alike td").nth(1).inner_text() == f"{np.nanmax(expected):.3f}"
        assert f"from {np.nanmin(expected):.2f} to {np.nanmax(expected):.2f}" in page.inner_text(
            "#matrix-range"
        )


def test_the_address_holds_every_choice_for_reload_back_and_a_link(visit, report):
    def view(page):
        return [
            page.inner_text(each)
            for each in (".question", "#unit-title", "#depth figcaption", "#values-density")
        ]

    page = visit(report, "#depth", plots=False)
    assert 0 <= top_of(page, "#depth") < 80
    page.select_option("#depth-unit", "weight")
    page.click("#values-density summary")
    page.wait_for_selector("#values-density td")
    page.locator(".card").first.click()
    assert f"<i>{200 + MISLABELLED}" in page.inner_text(".question")
    assert 0 <= top_of(page, "#story") < 80

    decider = page.locator("#story .decider").nth(2)
    number, layer = decider.locator(".line").first.inner_text().split()[1:]
    decider.scroll_into_view_if_needed()
    before, height = view(page), top_of(page, "#story")
    decider.click()
    assert page.inner_text("#unit-title") == f"channel {number} of {layer}"
    strengths = [float(each.split()[-1]) for each in page.locator("#unit-examples .line").all_inner_texts()]
    examples = digits().classes.examples[layer, int(number)]
    assert strengths == pytest.approx([each.strength for each in examples], rel=0.01)
    chosen = view(page)

    shared = visit(report, "#" + page.url.partition("#")[2], plots=False)
    assert view(shared) == chosen
    assert 0 <= top_of(shared, "#units") < 80
    page.reload()
    assert view(page) == chosen
    page.go_back()
    assert (view(page), top_of(page, "#story")) == (before, pytest.approx(height, abs=2))
    for link in page.locator("nav a").all():
        link.click()
        assert 0 <= top_of(page, "#" + page.url.partition("#")[2].partition("?")[0]) < 80
    assert view(page) == before

    wrong = visit(report, "#units?unit-layer=<b>&unit=99999&sample=%&matrix-layer=-1", plots=False)
    assert wrong.inner_text("#unit-title").startswith("channel")
    assert "asks for unit-layer <b>, unit 99999" in wrong.inner_text("#missing")
    assert page.inner_text("#missing") == ""


def test_every_figure_is_saved_with_its_title_and_legend(visit, report):
    page = visit(report)
    saved, names = {}, {}
    for figure in page.locator("figure").all():
        with page.expect_download() as download:
            figure.locator(".save").click()
        names[figure.get_attribute("data-name")] = download.value.suggested_filename
        root = ElementTree.parse(download.value.path()).getroot()
        text = saved[figure.get_attribute("data-name")] = " ".join(" ".join(root.itertext()).split())
        expected = figure.locator("figcaption b, .choices, .legend:not(g), .legendtext").all_text_contents()
        assert [word for word in " ".join(expected).split() if word.strip(".") not in text] == []
        pictures = {f"#{image.get('id')}" for image in root.iter(f"{SVG}image")}
        assert {use.get("href") for use in root.iter(f"{SVG}use")} <= pictures
    assert {"map", "units", "graph", "unit", "matrix", "roc", "replaced", "differences"} <= set(saved)
    assert "synapses, all weighted layers" in saved["matrix"]
    sample = page.inner_text(".about .muted").split()[0]
    assert sample in saved["map"] and names["map"].startswith(f"map-i-{sample[3:]}-What-raised")


def test_the_keyboard_keeps_its_focus_and_reaches_the_values(visit, report):
    def focused():
        return page.evaluate("document.activeElement.closest('section')?.id")

    page = visit(report, plots=False)
    page.locator(".card").first.focus()
    for key in ("ArrowRight", "Enter"):
        page.keyboard.press(key)
    assert focused() == "story"
    assert page.locator(".card").nth(1).locator("bdi").inner_text() in page.inner_text(".question")
    for key in ("Tab", "Tab", "Tab", "Enter"):
        sample = page.input_value("#sample")
        page.keyboard.press(key)
    assert (focused(), page.input_value("#sample") != sample) == ("story", True)
    page.locator(".graph a").first.focus()
    page.keyboard.press("Enter")
    assert focused() == "units"

    for summary in page.locator("summary").all():
        summary.focus()
        page.keyboard.press("Enter")
        summary.locator("xpath=..").locator("td").first.wait_for()
    row = page.locator("#values-similarity tr").nth(1).locator("td").all_inner_texts()
    values = digits().classes.similarity(digits().paths).values[:, 0]
    assert list(map(float, row[1:])) == pytest.approx(np.percentile(values, [5, 25, 50, 75, 95]), abs=1e-3)


def test_back_restores_the_focus_and_down_moves_down(visit, report):
    page = visit(report, plots=False)
    cards = page.locator(".card")
    cards.first.focus()
    page.keyboard.press("ArrowDown")
    first, below = cards.first.bounding_box(), page.locator(":focus").bounding_box()
    assert below["x"] == first["x"] and below["y"] > first["y"]
    left = page.locator(":focus").inner_text()
    page.keyboard.press("Enter")
    page.go_back()
    assert page.locator(":focus").inner_text() == left


def test_a_findings_link_lands_on_the_view_that_it_speaks_of(visit, report):
    page = visit(report, "#findings?matrix-layer=1&matrix-unit=weight&depth-unit=weight", plots=False)
    page.locator('.headlines a[href^="#matrix"]').click()
    assert page.url.partition("#")[2] == "matrix?depth-unit=weight"


def test_on_a_phone_links_are_large_and_differences_are_on_the_screen(visit, report):
    page = visit(report, plots=False, viewport={"width": 390, "height": 760}, is_mobile=True, has_touch=True)
    links = page.locator("nav a, .differences a, select, summary").locator("visible=true")
    assert min(each.bounding_box()["height"] for each in links.all()) >= 43
    box = page.locator(".differences th", has_text="noisy").first.bounding_box()
    assert box["x"] + box["width"] < 390


def test_on_a_phone_a_swipe_over_a_plot_scrolls_the_page(visit, report):
    page = visit(report, "#depth", viewport={"width": 390, "height": 760}, is_mobile=True, has_touch=True)
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    box, session = page.locator("#plot-density .nsewdrag").bounding_box(), page.context.new_cdp_session(page)
    x, y, before = box["x"] + box["width"] / 2, box["y"] + box["height"] - 10, page.evaluate("scrollY")
    for step, kind in enumerate(["touchStart", *["touchMove"] * 6, "touchEnd"]):
        points = [] if kind == "touchEnd" else [{"x": x, "y": y - 25 * step}]
        session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    page.wait_for_function(f"scrollY > {before} + 80", timeout=20_000)


@pytest.mark.parametrize("case", UNUSUAL)
def test_reports_that_lack_something_still_work(case, visit, tmp_path):
    given = case()[0]
    effpath.write_report(out=tmp_path / "r.html", **given)
    page = visit(tmp_path / "r.html")
    assert "depth-unit" not in work_every_list(page, most=2)
    assert page.locator("#plot-matrix").count() == (len(given["classes"]) > 2)
    if case is sentences_of_any_length_and_an_empty_layer:
        choose(page, matrix_layer=str(given["classes"].weighted_layers.index("idle")))
        assert page.inner_text("#matrix-note").startswith("No class path enters this layer")
        assert not page.is_visible("#plot-matrix")


def test_choosing_a_neuron_or_a_token_of_the_answer_shows_its_own(visit, tmp_path):
    content = answered()
    save(render(content), tmp_path / "r.html")
    page = visit(tmp_path / "r.html")
    assert page.locator(".answer [aria-current]").inner_text().strip() == "w7"  # the one that was steered
    page.locator(".answer a").first.click()
    assert "“\xa0w6”" in page.inner_text(".question h3") and not page.locator("[data-name=steering]").count()
    table = drawn_tables(content)[0, 0]
    page.locator('[data-neuron="4"]').click()
    panel = page.locator(".neuron").locator("visible=true")
    assert f"neuron {table.unit.iloc[4]}" in panel.locator("h3").inner_text()
    lines = page.locator("path.chosen").evaluate_all(
        "lines => lines.map((each) => each.dataset.ends.split(' '))"
    )
    assert lines and all("4" in ends for ends in lines)
    page.reload()
    assert f"neuron {table.unit.iloc[4]}" in panel.locator("h3").inner_text()
    with page.expect_download() as download:
        page.locator("[data-name=graph] .save").click()
    assert "w6" in download.value.suggested_filename
    assert len(list(ElementTree.parse(download.value.path()).iter(f"{SVG}circle"))) == len(table)


def test_a_page_works_in_a_notebooks_frame_and_leaves_its_history_alone(visit, tmp_path):
    (tmp_path / "cell.html").write_text(render(answered())._repr_html_(), "utf-8")
    page = visit(tmp_path / "cell.html", plots=False)
    frame, steps = page.frame_locator("iframe"), page.evaluate("history.length")
    frame.locator('[data-neuron="2"]').click()
    assert frame.locator('[data-panel="2"]').is_visible()
    assert page.evaluate("history.length") == steps


def test_differences_of_heads_and_a_class_circuits_graph_lead_to_their_heads(visit, tmp_path):
    given = heads_that_differ()
    effpath.write_report(out=tmp_path / "r.html", **given)
    page = visit(tmp_path / "r.html", plots=False)
    table = given["differences"]
    first = table.iloc[(table.p >= 0.05).to_numpy().argsort(kind="stable")[0]]
    row = page.locator(".differences tr").nth(1)
    assert row.locator("td").nth(1).inner_text() == f"{first.difference:+.2f}".replace("-", "−")
    assert "mean effect on the score" in page.inner_text("#differences .lead")
    row.locator("a").click()
    assert page.inner_text("#unit-title").endswith(f".{first.unit} of {first.layer}")

    page.select_option("#circuit", "1")
    assert page.locator("#circuits .graph path").count() > 3
    head = page.locator("#circuits .graph a", has_text="head").first
    name = head.locator("text[font-weight]").text_content()
    head.click()
    assert page.inner_text("#unit-title").startswith(f"{name} of ")


def test_many_long_names_stay_within_a_narrow_page_and_a_saved_text_within_its_figure(visit, tmp_path):
    given = many_classes(40, lambda number: f"class {number} " + "with a name that goes on" * 4)
    effpath.write_report(out=tmp_path / "r.html", **given)
    page = visit(tmp_path / "r.html", viewport={"width": 390, "height": 760})
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    assert len(set(page.locator("#plot-matrix").evaluate("plot => plot.data[0].x"))) == 40
    with page.expect_download() as download:
        page.locator("#unit-view .save").click()
    assert len(download.value.suggested_filename) < 130
    root = ElementTree.parse(download.value.path()).getroot()
    left, _, width, _ = map(float, root.get("viewBox").split())
    unclipped = [each for each in root if each.tag == f"{SVG}text"]
    assert all(float(each.get("x")) + float(each.get("textLength")) < left + width for each in unclipped)
    assert any("goes on" in each.text for each in root.iterfind(f"{SVG}svg/{SVG}text"))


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
    assert f"except for the {len(heatmap(page)[0])} classes" in page.inner_text("#about")
