"""The timeline page in real Chromium."""

import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from cueline.timeline import write_timeline
from tests.support.chromium import CHROMIUM_ARGUMENTS, CHROMIUM_PATH
from tests.timeline.traces import record_booking_trace, record_trace, truncate_trace

pytestmark = pytest.mark.skipif(not CHROMIUM_PATH, reason="Chromium is not installed")

MARKUP = "</script><!--<script><img src=x onerror=alert(1)> $style &amp; hi"
CAPTURE_CANVAS_SCRIPT = "document.getElementById('lanes').toDataURL()"
FIRST_ROW_OFFSET_PX = 16


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    directory = tmp_path_factory.mktemp("traces")
    markup_trace = record_trace(directory, app=[{"at": 500, "text": MARKUP}], model=[{"say": "Hi."}])
    return {"booking": record_booking_trace(directory), "markup": markup_trace}


@pytest.fixture(scope="module")
def browser(traces):
    """Depends on `traces`, since no session can be simulated while Playwright's loop runs in this thread."""
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM_PATH, args=CHROMIUM_ARGUMENTS)


@pytest.fixture
def open_timeline(browser):
    """A function that opens a trace's page. The page must log no error, and request nothing but itself."""
    page = browser.new_page(viewport={"width": 1400, "height": 900})
    errors = []
    requested_urls = []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    page.on("request", lambda request: requested_urls.append(request.url))

    def open_page(trace, url_fragment=""):
        page.goto(write_timeline(trace).as_uri() + url_fragment)
        wait_for_redraw(page)
        return page

    yield open_page
    page.close()
    assert errors == []
    assert len(requested_urls) == 1


def wait_for_redraw(page):
    page.evaluate("new Promise((resolve) => requestAnimationFrame(() => requestAnimationFrame(resolve)))")


def move_pointer(page, lane_name, width_fraction):
    header_box = page.locator("#lane-headers div", has_text=lane_name).bounding_box()
    canvas_box = page.locator("#lanes").bounding_box()
    x = canvas_box["x"] + width_fraction * canvas_box["width"]
    page.mouse.move(x, header_box["y"] + FIRST_ROW_OFFSET_PX)


def test_hover_and_click_show_delay_breakdown(open_timeline, traces):
    page = open_timeline(traces["booking"], "#6-8")
    move_pointer(page, "Reply delay", 0.5)
    expect(page.locator("#tooltip")).to_contain_text("tools1,400 ms")
    page.mouse.down()
    page.mouse.up()
    durations = re.findall(r"([\d,]+) ms", page.inner_text("#details .delay-parts"))
    *parts_ms, total_ms = (int(duration.replace(",", "")) for duration in durations)
    assert sum(parts_ms) == total_ms == 2650
    expect(page.locator(".row[aria-current]")).to_contain_text("You're booked")


def test_zoom_and_drag_update_url_fragment(open_timeline, traces):
    page = open_timeline(traces["booking"], "#2-10")
    page.keyboard.press("+")
    expect(page).to_have_url(re.compile("#3.50-8.50$"))
    move_pointer(page, "AudioOutput", 0.5)
    page.mouse.down()
    move_pointer(page, "AudioOutput", 0.3)
    page.mouse.up()
    expect(page).to_have_url(re.compile("#4.50-9.50$"))
    move_pointer(page, "AudioOutput", 0.5)
    page.keyboard.down("Control")
    page.mouse.wheel(0, -100)
    expect(page).to_have_url(re.compile(r"#5\.3\d-8\.6\d$"))


def test_search_result_shows_reason_for_dropped_draft(open_timeline, traces):
    page = open_timeline(traces["booking"])
    page.get_by_label("Search the call").fill("new words")
    page.locator(".row").click()
    expect(page.locator("#details")).to_contain_text("The caller's words changed")
    expect(page.locator("#details")).to_contain_text("tree please book it")


def test_canvas_is_redrawn_when_theme_changes(open_timeline, traces):
    page = open_timeline(traces["booking"])
    light_image = page.evaluate(CAPTURE_CANVAS_SCRIPT)
    page.emulate_media(color_scheme="dark")
    wait_for_redraw(page)
    assert page.evaluate(CAPTURE_CANVAS_SCRIPT) != light_image
    page.get_by_label("Light or dark").click()
    wait_for_redraw(page)
    assert page.evaluate(CAPTURE_CANVAS_SCRIPT) == light_image


def test_markup_in_transcript_is_displayed_as_text(open_timeline, traces):
    page = open_timeline(traces["markup"])
    page.keyboard.press("n")
    expect(page.locator(".row").first).to_contain_text(MARKUP)
    expect(page.locator("#details")).to_contain_text(MARKUP)
    assert page.locator("img").count() == 0


@pytest.mark.parametrize(
    ("last_line_substring", "expected_text"), [(b"cueline-trace", "Nothing"), (b'"running"', "book: running")]
)
def test_truncated_trace_shows_notice(open_timeline, traces, tmp_path, last_line_substring, expected_text):
    trace = Path(shutil.copy(traces["booking"], tmp_path))
    page = open_timeline(truncate_trace(trace, last_line_substring))
    expect(page.get_by_text("This trace was cut short")).to_be_visible()
    expect(page.locator("#list")).to_contain_text(expected_text)
