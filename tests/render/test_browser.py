"""report.html, the page of a comparison and report.svg, in real Chromium."""

import base64
import html
import json
import runpy
import struct
from dataclasses import replace
from xml.etree import ElementTree

import archives
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sample_reports import SAMPLES, leaking, sample, with_text
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys
from support import ROOT, on_path

from tfleak.analysis.diagnose import diagnose
from tfleak.experiments.compare import compare
from tfleak.recording.reader import read_recording
from tfleak.render.formats import FORMATS
from tfleak.render.pages import render_comparison_html
from tfleak.report import SourceLine

SCREENSHOT = runpy.run_path(str(ROOT / "reports/screenshot.py"))
HOSTILE = """"'></title></style><script>document.title=1</script><img src=x.png>{{7*7}}&amp;"""


class Browser:
    def __init__(self, driver, folder):
        self.driver, self.folder = driver, folder
        self.run = driver.execute_script

    def open(self, text, width=1200, scheme="light", name="page.html", scripts=True):
        """Returns what else the page asked for."""
        path = self.folder / name
        path.write_text(text, encoding="utf-8")
        screen = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        media = {"features": [{"name": "prefers-color-scheme", "value": scheme}]}
        self.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", media)
        self.driver.execute_cdp_cmd("Emulation.setScriptExecutionDisabled", {"value": not scripts})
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

    def texts(self, selector):
        """Returns the text of each element that is on show."""
        script = """return [...document.querySelectorAll(arguments[0])]
            .filter(each => each.checkVisibility() && each.getBoundingClientRect().width)
            .map(each => (each.innerText ?? each.textContent).trim().replace(/\\s+/g, " "))"""
        return self.run(script, selector)

    def find(self, selector):
        return self.driver.find_element("css selector", selector)

    def in_chart(self, across, up):
        """Returns the point on the screen that is at these fractions of the first chart."""
        self.run("document.querySelector('.area').scrollIntoView({block: 'nearest'})")
        box = self.boxes(".area")[0]
        return {"x": box["left"] + across * box["width"], "y": box["bottom"] - up * box["height"]}

    def mouse(self, action, point):
        button = {} if action == "Moved" else {"button": "left", "clickCount": 1}
        event = {"type": f"mouse{action}", **point, **button}
        self.driver.execute_cdp_cmd("Input.dispatchMouseEvent", event)

    def drag(self, start, end):
        self.mouse("Pressed", self.in_chart(start, 0.1))
        self.mouse("Released", self.in_chart(end, 0.1))

    def press(self, *keys):
        ActionChains(self.driver).send_keys(*keys).perform()

    @property
    def axes(self):
        return self.texts(".x-ticks text"), self.texts(".y-ticks text")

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


def comparison_page(before, after=None):
    after = after or sample("healthy")
    return render_comparison_html(compare(before, after), before, after)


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
    fix, [chart] = browser.boxes(".fix")[0], browser.boxes(".area")
    assert fix["bottom"] < chart["top"] and chart["bottom"] < 900
    assert report.findings[0].source in browser.text


def test_a_far_limit_does_not_flatten_the_chart_and_a_near_one_is_above_the_data(browser):
    browser.open(page("leak"))
    assert browser.boxes("path.holder-0")[0]["height"] > browser.boxes(".area")[0]["height"] / 2
    assert len(browser.boxes(".epoch line")) == 6 and not browser.boxes(".limit line")
    browser.open(page("near the limit"))
    assert browser.boxes(".limit line")[0]["bottom"] < browser.boxes("path.total")[0]["top"]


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
    assert "2.22.0" not in browser.find(".folded").text
    browser.run("document.querySelectorAll('.folded summary').forEach(each => each.click())")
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

    def elements(text, render):
        report = with_text(text)
        first = report.findings[0]
        excerpt = (SourceLine(line=first.line, indent=0, source=f"y = {text}"),)
        report = replace(report, findings=[replace(first, excerpt=excerpt), *report.findings[1:]])
        assert browser.open(render(report)) == []
        browser.find(".area").send_keys(Keys.ARROW_LEFT)
        assert f"x = {text}" in browser.text and browser.errors() == []
        return browser.run(tags)

    assert elements("a", comparison_page) == elements(HOSTILE, comparison_page)
    assert elements("a", FORMATS["html"]) == elements(HOSTILE, FORMATS["html"])
    assert f"y = {HOSTILE}" in browser.text and HOSTILE in browser.texts(".tip")[0]


def test_the_page_runs_no_script_but_its_own(browser):
    browser.open(page("leak").replace("<main>", "<main><script>document.title = 'ran'</script>"))
    assert browser.driver.title != "ran" and "Content Security Policy" in browser.errors()[0]


def test_it_shows_inside_a_sandboxed_frame_as_in_a_notebook(browser):
    size = "width=900 height=700"
    browser.open(f'<iframe sandbox=allow-scripts {size} srcdoc="{html.escape(page("leak"))}">')
    assert browser.errors() == []
    browser.driver.switch_to.frame(0)
    assert browser.boxes("path.holder-0")[0]["width"] > 300
    browser.find(".bands a").click()  # it must not load the address of the notebook
    assert browser.run("return document.activeElement.className") == "entry lit"


@pytest.mark.parametrize("width", [360, 1200])
def test_without_scripts_it_has_the_chart_the_links_and_no_dead_controls(browser, width):
    browser.open(page("leak"), width=width, scripts=False)
    assert browser.texts("button") == [] and browser.texts(".help") == []
    assert browser.boxes("path.holder-0")[0]["width"] > width / 3
    assert browser.run("return document.documentElement.scrollWidth") <= width
    browser.find(".bands a").click()
    assert browser.texts(":target")[0].startswith("1 train.py:30 238 MiB")
    browser.find(":target a").click()
    assert browser.find(":target").get_attribute("id") == "finding-1"


def test_a_finding_and_the_bands_of_other_lines_lead_to_each_other(browser):
    """The finding is on the line that makes the iterator. Other lines allocate its memory."""
    report = archives.report_of("reinit_rebuild")
    largest = max((band for band in report.history.bands if band.file), key=lambda b: max(b.bytes))
    assert largest.line != report.findings[0].line
    browser.open(FORMATS["html"](report))

    link = browser.find(".bands a")
    assert link.text == f"{largest.file}:{largest.line}"
    link.click()
    assert browser.find(".entry:focus").text.startswith(f"1 {largest.file}:{largest.line}")
    assert len(browser.boxes(".dimmed path.lit")) == 1
    browser.find(".pin a").click()
    assert browser.find(":focus").get_attribute("id") == "finding-1"


def test_pointing_shows_the_values_of_that_step_until_the_pointer_leaves(browser):
    browser.open(page("leak"))
    at_rest = browser.texts(".key")
    browser.mouse("Moved", browser.in_chart(0.5, 0.45))
    [tip] = browser.texts(".tip")
    step = int(tip.removeprefix("step ").partition(",")[0])
    assert 55 <= step <= 65 and f"train.py:30 {2 * (step - 1)} MiB" in tip
    assert f"train.py:30 {2 * (step - 1)} MiB" in browser.texts(".key")[0]
    assert browser.texts(".bands .lit") == ["train.py:30"]
    browser.mouse("Moved", {"x": 1, "y": 1})
    assert browser.texts(".key") == at_rest and browser.texts(".tip") == [""]


def test_a_touch_shows_values_that_stay_on_a_phones_screen(browser):
    browser.open(page("leak"), width=360)
    for across in (0.05, 0.45, 0.55, 0.95):
        for kind, points in (("touchStart", [browser.in_chart(across, 0.45)]), ("touchEnd", [])):
            touch = {"type": kind, "touchPoints": points}
            browser.driver.execute_cdp_cmd("Input.dispatchTouchEvent", touch)
        [tip] = browser.boxes(".tip")
        assert "in all" in browser.texts(".tip")[0] and 0 <= tip["left"] < tip["right"] <= 360
    whole = browser.axes
    browser.find("[data-zoom=in]").click()
    assert "0" in whole[0] and "0" not in browser.axes[0]


def test_the_keyboard_reads_values_zooms_and_resets(browser):
    browser.open(page("leak"))
    whole = browser.axes
    browser.press(Keys.TAB * 3)  # the finding's band, the button that zooms in, and the chart
    assert "train.py:30 238 MiB" in browser.texts(".tip")[0]
    browser.press(Keys.HOME, Keys.PAGE_DOWN, Keys.PAGE_DOWN, Keys.ARROW_UP)
    assert "shuffle at train.py:11 100 MiB" in browser.texts(".tip")[0]
    browser.find(".area").send_keys(Keys.SHIFT, Keys.PAGE_DOWN, Keys.NULL, Keys.ENTER)
    steps = [int(tick) for tick in browser.axes[0]]
    assert 19 <= min(steps) < max(steps) <= 31
    browser.press(Keys.END)
    assert "120" in browser.axes[0]  # the view follows the cursor
    browser.press(Keys.ESCAPE)
    assert browser.axes == whole
    browser.press("+")
    assert browser.axes != whole
    browser.press("-")
    assert browser.axes == whole and browser.errors() == []


def test_dragging_zooms_into_those_steps_and_rescales_both_axes(browser):
    browser.open(FORMATS["html"](leaking(rate=20).report()))
    whole = browser.axes
    browser.drag(0.3, 0.1)
    steps, sizes = browser.axes
    assert steps[0] == "10" and steps[-1] in ("30", "35")
    assert whole[1][-1] == "3 GiB" and sizes[-1] == "1 GiB"
    # The shapes, the ticks and the epochs have all moved alike: epoch 2 begins at step 21.
    ten, fifteen, twenty = (box["left"] for box in browser.boxes(".x-ticks line")[:3])
    [epoch] = browser.boxes(".epoch:not(.outside) line")
    assert epoch["left"] == pytest.approx(twenty + (fifteen - ten) / 5, abs=1)
    browser.mouse("Moved", {"x": twenty, "y": browser.in_chart(0, 0.55)["y"]})
    assert browser.texts(".tip")[0].startswith("step 20,")
    assert "train.py:30 380 MiB" in browser.texts(".tip")[0]
    browser.find("[data-zoom=reset]").click()
    assert browser.axes == whole


def test_a_band_that_is_shown_alone_fills_the_chart(browser):
    browser.open(FORMATS["html"](leaking(rate=0.25).report()))
    whole = browser.axes
    browser.find(".entry:has(.holder-0) b").click()
    assert browser.axes[1][-1] == "30 MiB" and len(browser.texts(".shapes path")) == 1
    assert browser.boxes("path.alone")[0]["height"] > 0.8 * browser.boxes(".area")[0]["height"]
    browser.find("[data-zoom=reset]").click()
    assert browser.axes == whole and len(browser.texts(".shapes path")) > 3


def test_a_forecast_has_values_too_and_does_not_set_the_scale_of_a_zoomed_past(browser):
    browser.open(FORMATS["html"](archives.report_of("forecast_replay_buffer")))
    browser.mouse("Moved", browser.in_chart(0.8, 0.1))
    [tip] = browser.texts(".tip")
    assert tip.startswith("forecast for") and "top of its range" in tip and "in all" not in tip
    browser.drag(0.05, 0.15)
    assert browser.axes[1][-1] in ("600 MiB", "800 MiB") and browser.errors() == []


def test_paper_has_what_is_folded_on_the_screen(browser):
    browser.open(page("a peak"), scheme="dark")
    count = "window.folded = document.querySelectorAll('details:not([open])').length"
    browser.run(f"addEventListener('beforeprint', () => {count})")
    printed = browser.driver.execute_cdp_cmd("Page.printToPDF", {})
    assert base64.b64decode(printed["data"]).startswith(b"%PDF")
    assert browser.run("return window.folded") == 0 and browser.boxes("details:not([open])")


@pytest.mark.parametrize("width", [360, 1200])
def test_a_comparison_overlays_the_runs_under_its_verdict(browser, width):
    assert browser.open(comparison_page(sample("leak")), width=width) == []
    assert browser.texts("h1")[0].startswith("leak \N{RIGHTWARDS ARROW} healthy: 2 fixed.")
    assert browser.run("return document.documentElement.scrollWidth") <= width
    [before], [after] = browser.boxes("path.line.before"), browser.boxes("path.line.after")
    assert after["width"] == pytest.approx(before["width"] * 40 / 120, abs=5)
    assert before["top"] < after["top"]
    browser.mouse("Moved", browser.in_chart(0.2, 0.9))
    assert "before, in all" in browser.texts(".tip")[0] and "after, in" in browser.texts(".tip")[0]
    browser.mouse("Moved", browser.in_chart(0.9, 0.9))  # the second run has ended
    assert "after, in all" not in browser.texts(".tip")[0] and browser.errors() == []


@pytest.mark.parametrize("name", ["gpu", "nothing watched"])
def test_the_chart_shows_as_an_image_with_all_its_words_inside(browser, name):
    assert browser.open(FORMATS["svg"](sample(name)), name="chart.svg") == []
    [whole] = browser.boxes(":root")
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
    shapes = {"rect", "path", "line"}
    assert tags == {"svg", "title", "style", "text", "g", *shapes}


def test_a_screenshot_is_a_png_of_one_screen(tmp_path):
    on_path("chromium")
    (tmp_path / "report.html").write_text(page("leak"), encoding="utf-8")
    SCREENSHOT["screenshot"](tmp_path / "report.html", tmp_path / "report.png")
    image = (tmp_path / "report.png").read_bytes()
    assert image.startswith(b"\x89PNG") and struct.unpack(">II", image[16:24]) == (1200, 900)
