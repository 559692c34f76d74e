"""The report in headless Firefox, driven through its own Marionette protocol."""

import shutil
import socket
from xml.etree import ElementTree

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:'telnetlib' is deprecated")]


@pytest.fixture
def firefox(tmp_path):
    from marionette_driver.marionette import Marionette

    program = next(filter(None, map(shutil.which, ("firefox-esr", "firefox"))), None)
    assert program, "This test needs firefox-esr or firefox on PATH."
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    preferences = {"browser.download.folderList": 2, "browser.download.dir": str(tmp_path)}
    preferences |= {"network.dns.disabled": True, "browser.download.alwaysOpenPanel": False}
    options = {"gecko_log": str(tmp_path / "firefox.log"), "workspace": str(tmp_path), "startup_timeout": 300}
    browser = Marionette("127.0.0.1", port, bin=program, headless=True, prefs=preferences, **options)
    try:
        browser.start_session()
        browser.set_window_rect(width=1280, height=900)
        yield browser
    finally:
        browser.cleanup()


def test_firefox_draws_follows_links_goes_back_and_saves(firefox, report, tmp_path):
    from marionette_driver import Wait

    def find(selector):
        return firefox.find_element("css selector", selector)

    def top_of(selector):
        return firefox.execute_script("return arguments[0].getBoundingClientRect().top", [find(selector)])

    firefox.navigate(report.as_uri() + "#story?sample=0-7&graph=20&depth-unit=weight")
    Wait(firefox, timeout=180).until(lambda _: find("body").get_attribute("data-ready") is not None)
    assert len(firefox.find_elements("css selector", ".plot .cartesianlayer")) == 11
    assert "<i>207" in find(".question").text
    assert find("#plot-density .ytitle").text.endswith("weights")
    assert 0 <= top_of("#story") < 80
    assert find(".maps .picture").rect["width"] == 256

    unit = find("#story .decider .line").text.split()
    find("#story .decider").click()
    assert find("#unit-title").text == f"channel {unit[1]} of {unit[2]}"
    assert 0 <= top_of("#units") < 80
    firefox.refresh()
    assert find("#unit-title").text == f"channel {unit[1]} of {unit[2]}"
    firefox.go_back()
    assert "unit=" not in firefox.get_url().replace("depth-unit=", "")

    find('[data-name="map"] .save').click()
    (file,) = Wait(firefox, timeout=60).until(
        lambda _: [each for each in tmp_path.glob("map-i-207-*.svg") if each.stat().st_size]
    )
    assert "Where the evidence lies" in ElementTree.parse(file).getroot().itertext()
    assert firefox.execute_script("return window.ran", sandbox=None) is None
