"""The HTML report in headless Chromium. Without Chromium these fail; they never skip."""

import pytest
from headless_chromium import open_tab
from support.sample_reports import AWKWARD_TEXTS, CULPRIT, diagnosed_failure, pipeline, report, report_full_of

from onnxproof.core.text import printable
from onnxproof.views.report_files import write_reports

pytestmark = pytest.mark.browser

PHONE, DESKTOP = 360, 1200
CROWDED = diagnosed_failure(
    200, 400, ("logits", "hidden"), ("decoder.onnx", "merged.onnx"), ("onnxruntime", "openvino")
)
COMPLAINTS = {"Log.entryAdded", "Runtime.consoleAPICalled", "Runtime.exceptionThrown"}


@pytest.fixture(scope="module")
def tab():
    with open_tab() as opened:
        yield opened


@pytest.fixture
def show(tab, tmp_path):
    """Opens a report, and holds every page to a silent console and no request beyond itself."""

    def show(result, **view):
        page = tmp_path / "report.html"
        write_reports(result, [page])
        tab.show(page, **view)
        assert tab.evaluate("document.scripts.length") == 0
        assert [event for event in tab.events if event["method"] in COMPLAINTS] == []
        requests = [event["params"] for event in tab.events if event["method"] == "Network.requestWillBeSent"]
        assert {each["request"]["url"] for each in requests} - {"data:,"} == {page.as_uri()}

    return show


@pytest.mark.parametrize("verdict", ["pass", "fail", "inconclusive", "unverified"])
def test_the_verdict_comes_first(tab, show, verdict):
    show(report(verdict))
    assert tab.evaluate("document.body.innerText").split()[:2] == [verdict.upper(), "acme/model"]


def test_a_failure_is_told_in_full(tab, show):
    show(diagnosed_failure())
    text = tab.evaluate("document.body.innerText")
    for part in ("node_0", "translation", "a weight differs", "[1, 129]", "batch_size=9", "3.11.7", "onnxproof verify"):
        assert part in text
    assert tab.evaluate("document.querySelector('.culprit-label').innerText") == CULPRIT
    label, line = (
        tab.evaluate(f"document.querySelector('{each}').getBoundingClientRect().toJSON()")
        for each in (".culprit-label", "line.culprit")
    )
    assert label["left"] < line["left"] < label["right"]


@pytest.mark.parametrize("width", [PHONE, DESKTOP])
def test_a_crowded_page_fits_the_screen_and_shows_every_measurement(tab, show, width):
    show(CROWDED, width=width)
    assert tab.evaluate("document.querySelectorAll('#cases > .case').length") == 12
    tab.evaluate("document.querySelectorAll('section > details').forEach(each => each.open = true)")
    assert tab.evaluate("document.documentElement.scrollWidth") == width
    assert tab.evaluate("document.querySelectorAll('.case .mark').length") == 200 * 8


@pytest.mark.parametrize("width", [PHONE, DESKTOP])
def test_failed_checks_come_first_and_open_and_the_overview_leads_to_each(tab, show, width):
    def each(selector, expression):
        return tab.evaluate(f"[...document.querySelectorAll('{selector}')].map(each => {expression})")

    result = pipeline(failing=True)
    show(result, width=width)
    titles = each(".check", "each.firstElementChild.innerText")
    assert each(".check[open] > summary", "each.innerText") == titles[:2] == ["FAIL unet/fp16", "FAIL unet/int8"]
    assert each(".check", "each.querySelectorAll('.case').length")[:3] == [6, 5, 4]
    assert each(".check", "each.querySelector('.culprit-label')?.innerText ?? ''") == [CULPRIT, *[""] * 11]
    ids = each("[id]", "each.id")
    assert len(ids) == len(set(ids))
    targets = each("#checks a", "document.querySelector(each.hash).closest('.check').firstElementChild.innerText")
    assert targets == [f"{check.verdict.upper()} {check.name}" for check in result.checks]
    each(".check", "each.open = true")
    assert tab.evaluate("document.documentElement.scrollWidth") == width


def test_the_page_follows_the_colour_scheme(tab, show):
    def brightness(name):
        return tab.evaluate(f"getComputedStyle(document.body).{name}.match(/\\d+/g).reduce((sum, n) => sum + +n, 0)")

    show(report(), scheme="light")
    assert brightness("backgroundColor") > 600 > 150 > brightness("color")
    show(report(), scheme="dark")
    assert brightness("color") > 600 > 150 > brightness("backgroundColor")


@pytest.mark.parametrize("several", [False, True])
def test_markup_in_names_stays_text(tab, show, several):
    elements = "[...document.querySelectorAll('*')].map(each => [each.tagName, each.getAttributeNames()])"
    content = "document.documentElement.textContent"
    show(report_full_of("SAMPLE", several), width=PHONE)
    plain_elements, plain_content = tab.evaluate(elements), tab.evaluate(content)
    text = " ".join(AWKWARD_TEXTS) + "long" * 50
    show(report_full_of(text, several), width=PHONE)
    assert tab.evaluate(elements) == plain_elements
    assert tab.evaluate(content) == plain_content.replace("SAMPLE", printable(text))
    assert tab.evaluate("document.documentElement.scrollWidth") == PHONE
