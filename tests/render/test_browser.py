"""report.html and report.svg, in real Chromium."""

import html
import json
import runpy
import struct
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sample_reports import SAMPLES, sample, with_text
from selenium import webdriver
from support import ROOT, on_path

from tfleak.analysis.diagnose import diagnose
from tfleak.recording.reader import read_recording
from tfleak.render.formats import FORMATS

SCREENSHOT = runpy.run_path(str(ROOT / "reports/screenshot.py"))
HOSTILE = """"'></title></style><script>document.title=1</script><img src=x.png>{{7*7}}&amp;"""


class Browser:
    def __init__(self, driver, folder):
        self.driver, self.folder = driver, folder
        self.run = driver.execute_script

    def open(self, text, width=1200, scheme="light", name="page.html"):
        """Returns what else the page asked for."""
        path = self.folder / name
        path.write_text(text, encoding="utf-8")
        screen = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        media = {"features": [{"name": "prefers-color-scheme", "value": scheme}]}
        self.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", media)
        self.driver.get("about:blank")
        self.driver.get_log("performance")
        self.errors()
        self.driver.get(path.as_uri())
        events = (json.loads(e["message"])["message"] for e in self.driver.get_log("performance"))
        asked = [e["params"] for e in events if e["method"] == "Network.requestWillBeSent"]
        urls = [event["request"]["url"] for event in asked if event["documentURL"] == path.as_uri()]
        urls.remove(path.as_uri())
        return [url for url in urls if not url.startswith("data:")]

    def errors(self):
        return [entry["message"] for entry in self.driver.get_log("browser")]

    def boxes(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])]"
        return self.run(f"{script}.map(each => each.getBoundingClientRect())", selector)

    @property
    def text(self):
        return self.run("return document.body.innerText")


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    options = webdriver.ChromeOptions()
    options.binary_location = on_path("chromium")
    for flag in SCREENSHOT["FLAGS"]:
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(on_path("chromedriver"))) as driver:
        yield Browser(driver, tmp_path_factory.mktemp("pages"))


def page(name):
    return FORMATS["html"](sample(name))


def test_a_request_and_an_error_would_be_seen(browser):
    assert browser.open("<img src=missing.png>") == [(browser.folder / "missing.png").as_uri()]
    assert browser.errors()


@pytest.mark.parametrize("name", SAMPLES)
def test_a_page_stands_alone_starts_with_the_answer_and_fits_a_phone(browser, name):
    assert browser.open(page(name), width=360) == []
    assert browser.errors() == []
    assert browser.text.startswith(sample(name).verdict.upper())
    assert browser.run("return document.querySelector('h1').innerText") == sample(name).headline
    assert browser.run("return document.documentElement.scrollWidth") <= 360


def test_a_real_run_has_its_fix_and_chart_on_the_first_screen(browser):
    report = diagnose(read_recording(str(ROOT / "tests/recordings/format-2")))
    browser.open(FORMATS["html"](report))
    fix, [chart] = browser.boxes(".fix")[0], browser.boxes(".chart")
    assert fix["bottom"] < chart["top"] and chart["bottom"] < 900
    assert report.findings[0].source in browser.text


def test_a_far_limit_does_not_flatten_the_chart_and_a_near_one_is_above_the_data(browser):
    browser.open(page("leak"))
    assert browser.boxes(".holder-0 path")[0]["height"] > browser.boxes(".chart")[0]["height"] / 2
    assert len(browser.boxes("line.epoch")) == 6 and not browser.boxes("line.limit")
    browser.open(page("near the limit"))
    assert browser.boxes("line.limit")[0]["bottom"] < browser.boxes(".total path")[0]["top"]


def test_the_gpu_is_beside_the_host_or_under_it_where_there_is_no_room(browser):
    browser.open(page("gpu"))
    host, gpu = browser.boxes("figure")
    assert gpu["left"] > host["right"] and gpu["top"] == host["top"]
    browser.open(page("gpu"), width=600)
    host, gpu = browser.boxes("figure")
    assert gpu["top"] > host["bottom"]


def test_it_follows_the_colour_scheme(browser):
    def brightness(scheme):
        browser.open(page("leak"), scheme=scheme)
        style = "const s = getComputedStyle(document.body); return [s.color, s.backgroundColor]"
        return [int(colour[4:].split(",")[0]) for colour in browser.run(style)]

    (ink, paper), (dark_ink, dark_paper) = brightness("light"), brightness("dark")
    assert max(ink, dark_paper) < 60 and min(paper, dark_ink) > 200


def test_a_page_has_the_ranks_the_stall_the_trials_and_the_notes(browser):
    browser.open(page("stalled"))
    for words in (
        "train.py:40 queue.get()",
        "had no effect",
        "No GPU",
        "Largest holders",
        "2.22.0",
    ):
        assert words in browser.text
    browser.open(page("ranks"))
    assert "<- differs" in browser.text


def test_the_users_text_stays_text(browser):
    tags = "return [...document.querySelectorAll('*')].map(each => each.tagName)"
    browser.open(FORMATS["html"](with_text("a")))
    harmless = browser.run(tags)
    assert browser.open(FORMATS["html"](with_text(HOSTILE))) == []
    assert browser.run(tags) == harmless and "SCRIPT" not in harmless
    assert f"x = {HOSTILE}" in browser.text and browser.errors() == []


def test_it_shows_inside_a_sandboxed_frame_as_in_a_notebook(browser):
    browser.open(f'<iframe sandbox width=900 height=700 srcdoc="{html.escape(page("leak"))}">')
    assert browser.errors() == []
    browser.driver.switch_to.frame(0)
    assert browser.boxes(".holder-0 path")[0]["width"] > 300


@pytest.mark.parametrize("name", ["gpu", "nothing watched"])
def test_the_chart_shows_as_an_image_with_all_its_words_inside(browser, name):
    assert browser.open(FORMATS["svg"](sample(name)), name="chart.svg") == []
    [whole] = browser.boxes("svg")
    for box in browser.boxes("text"):
        assert box["left"] >= 0 and box["right"] <= whole["right"]
        assert box["top"] >= 0 and box["bottom"] <= whole["bottom"]
    browser.open("<img src=chart.svg>")
    assert browser.run("return document.images[0].naturalWidth") == whole["width"]


@settings(max_examples=15)
@given(st.lists(st.sampled_from([HOSTILE, "]]>", "\x00", "\x1b", "\uffff", "\udce9", "é"])))
def test_the_chart_is_well_formed_and_has_no_script(pieces):
    image = ElementTree.fromstring(FORMATS["svg"](with_text("".join(pieces))).encode())
    tags = {element.tag.removeprefix("{http://www.w3.org/2000/svg}") for element in image.iter()}
    shapes = {"rect", "path", "line", "polyline", "polygon"}
    assert tags == {"svg", "title", "style", "text", "g", *shapes}


def test_a_screenshot_is_a_png_of_one_screen(tmp_path):
    on_path("chromium")
    (tmp_path / "report.html").write_text(page("leak"), encoding="utf-8")
    SCREENSHOT["screenshot"](tmp_path / "report.html", tmp_path / "report.png")
    image = (tmp_path / "report.png").read_bytes()
    assert image.startswith(b"\x89PNG") and struct.unpack(">II", image[16:24]) == (1200, 900)
