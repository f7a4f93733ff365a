import shutil

import pytest
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.select import Select

from tests.jobs.compare.conftest import PROMPTS, WARM, read_answers, read_json


@pytest.fixture
def page(browser, compared, tmp_path):
    """The report, far from the run's other files."""
    browser.get(shutil.copy(compared / "report.html", tmp_path / "alone.html").as_uri())
    return browser


def bare(text):
    """Without what the table of answers changes to keep a spreadsheet safe."""
    return text.replace("\0", "\ufffd").lstrip("'").strip()


def texts(page, selector):
    return page.execute_script("return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)", selector)


@pytest.mark.parametrize("width", [1280, 360])
def test_the_page_stands_alone_and_fits_the_screen(page, width):
    metrics = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    page.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
    page.refresh()

    assert texts(page, "h2")[0] == "Verdict"
    assert page.execute_script("return [...document.images].map(image => image.naturalWidth > 0)") == [True] * 6
    assert page.execute_script("return document.documentElement.scrollWidth") <= width
    assert page.get_log("browser") == []


def test_the_verdict_shows_the_first_test_prompts_unsteered_asked_and_steered(page, compared):
    comparison, answers = read_json(compared), read_answers(compared)
    verdict, prompts = comparison["verdicts"][0], comparison["protocol"]["prompts"][0]["test"][:3]
    tested = (row for row in answers if (row["stage"], bare(row["label"])) == ("test", verdict["label"]))
    by_case = {(bare(row["prompt"]), row["method"]): bare(row["answer"]) or "(no answer)" for row in tested}
    methods = ("unsteered", "prompted", verdict["favoured"])

    assert texts(page, "#verdict article:first-of-type h4") == prompts
    shown = map(bare, texts(page, "#verdict article:first-of-type .examples p"))
    assert list(shown) == [by_case[prompt, method] for prompt in prompts for method in methods]


def test_labels_and_prompts_stay_text(page):
    assert WARM in texts(page, "#verdict h3 bdi") and WARM in texts(page, "#influence caption bdi")
    assert set(texts(page, "#prompt option")) == {prompt for own in PROMPTS.values() for prompt in own}
    Select(page.find_element("id", "prompt")).select_by_visible_text("<b>the soup</b>")
    assert texts(page, "#question") == ["<b>the soup</b>"]


def test_the_slider_goes_through_the_answers_at_each_strength(page, compared):
    prompt = read_json(compared)["protocol"]["prompts"][0]["sweep"][0]
    own = [row for row in read_answers(compared) if (row["label"], row["prompt"].lstrip("'")) == (WARM, prompt)]
    expected = {float(row["strength"]): bare(row["answer"]) for row in own if row["method"] == "trained"}
    slider, shown = page.find_element("id", "slider"), {}

    slider.send_keys(Keys.HOME)
    for _ in range(int(slider.get_attribute("max"))):
        slider.send_keys(Keys.RIGHT)
        for heading in texts(page, "#cards article:nth-child(2) h3 small"):
            [shown[float(heading.split()[-2])]] = texts(page, "#cards article:nth-child(2) .text")

    assert len(expected) > 1
    assert {strength: bare(text) for strength, text in shown.items()} == expected
