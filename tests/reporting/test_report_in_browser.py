"""Tests of the report's layout and interaction in Chromium."""

import re
import shutil
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from cfg_core.analysis.analysis import Analysis
from cfg_core.analysis.formatting import format_number
from cfg_core.analysis.study_results import StudyResults
from cfg_core.execution.tasks.cells.flow import FlowEvaluationTask
from cfg_core.reporting.caveats import collect_notices, describe_selection_rule, list_ranking_notes
from cfg_core.storage.store import Store
from tests.data.samples import write_npz
from tests.support import (
    REFERENCE_DIRECTORY,
    REPOSITORY_ROOT,
    TINY_SETTINGS,
    assert_report_fits,
    build_two_class_images,
    launch_browser,
    open_browser_page,
    open_report_in_browser,
    read_results,
    read_verdict,
)

# This name has the special characters of spreadsheet formulas, HTML, LaTeX, Markdown and CSV.
MARKUP_NAME = '=1+1 </script><img src=x onerror=alert(1)> & 50% \\input{x} $_ |"'
PHONE_WIDTH = 380
TEMPLATE_DIRECTORY = REPOSITORY_ROOT / "cfg_core/reporting/report/templates"


@pytest.fixture(scope="module")
def browser():
    with launch_browser() as shared_browser:
        yield shared_browser


@pytest.fixture(scope="module")
def loaded_report(browser, finished_study):
    """The page and the error list of the report of `finished_study`. It is shared, because loading takes seconds."""
    with open_report_in_browser(finished_study / "report.html", browser=browser) as page_and_errors:
        yield page_and_errors


@pytest.fixture
def page(loaded_report):
    """The shared page, scrolled to the top. A console error, script error or network request fails the test."""
    shared_page, errors = loaded_report
    shared_page.evaluate("scrollTo(0, 0)")
    yield shared_page
    assert errors == []


def download_text(page, button_selector):
    with page.expect_download() as download:
        page.click(button_selector)
    return Path(download.value.path()).read_text()


def extract_words(text):
    """Return the alphanumeric words of `text`, separated by spaces, so that escape sequences do not matter."""
    return " ".join(re.findall(r"[^\W_]+", text))


def test_charts_render_offline_with_hover_text(page):
    assert page.locator(".chart .main-svg").count() >= 8 * 2
    page.locator("#fid-by-w .point").last.hover(force=True)
    assert "midpoint, 2 steps" in page.locator("#fid-by-w .hovertext").text_content()


def test_figure_and_summary_can_be_downloaded(page):
    assert download_text(page, "[data-svg=trade-off-0]").startswith("<svg")
    assert download_text(page, "[data-file='summary.tex']").startswith("\\begin{table*}")


def test_first_screen_has_verdict_rule_certainty_and_samples(page, finished_study):
    for selector in (".answer", ".verdict-lines", ".explanations", "#strip"):
        box = page.locator(selector).bounding_box()
        assert box["y"] + box["height"] < 800

    lines = list(read_verdict(finished_study)["lines"].values())
    for line, displayed_line in zip(lines, page.locator(".answer, .verdict-lines dd").all_inner_texts(), strict=True):
        assert displayed_line.startswith(line)  # The last line also has a duration.
    assert "at least 0.100" in page.inner_text(".explanations")
    assert "score.min_accuracy" in page.inner_text(".explanations")
    assert page.locator("#strip img").count() == 3 + 2  # A row for each w, the confirmation and real data.
    assert "(EMA)" in page.inner_text("#method")


def test_verdict_and_score_table_have_confirmed_fid(page, finished_study):
    expected = f"{format_number(read_verdict(finished_study)['best']['fid'])} ("
    for selector in (".answer", "#scores tbody tr"):
        assert expected in " ".join(page.locator(selector).first.inner_text().split())
    assert expected in (finished_study / "summary.md").read_text().splitlines()[2]


def assert_rounds_to(text, expected_values):
    """Assert that the numbers in `text` are `expected_values` without any None, rounded to the digits displayed."""
    number_texts = re.findall(r"-?\d+(?:\.\d+)?", text)
    values = [value for value in expected_values if value is not None]
    for number_text, value in zip(number_texts, values, strict=True):
        assert number_text == f"{value:.{len(number_text.partition('.')[2])}f}"


def test_every_number_in_ranking_is_in_verdict_json_and_follows_from_results(page, finished_study):
    records = read_verdict(finished_study)["ranking"]
    results = read_results(finished_study)
    titles = page.locator("#ranking th").all_inner_texts()
    rows = [row.locator("td").all_inner_texts() for row in page.locator("#ranking tbody tr").all()]
    assert (len(rows), len(titles)) == (4, 8)

    for record, (name, optimum, gap, outcome, w, fid, accuracy, cost) in zip(records, rows, strict=True):
        assert (name, outcome) == (record["setting"], record["outcome"])
        for text, key in ((optimum, "merit"), (w, "w"), (cost, "passes")):
            assert_rounds_to(text, [record[key]])
        for text, key in ((fid, "fid"), (accuracy, "accuracy")):
            assert_rounds_to(text, [record[key], record[f"{key}_low"], record[f"{key}_high"]])
        if record is not records[0]:
            assert_rounds_to(gap, [100 * record[key] for key in ("gap", "gap_low", "gap_high")])
            assert float(optimum) / float(rows[0][1]) - 1 == pytest.approx(record["gap"], abs=1e-3)

        cells = results[results.p.map("p={}, ".format) + results.schedule == name]
        means = cells.groupby("w")[["fid", "accuracy", "passes"]].mean()
        adjacent_means = pd.concat([means.loc[: record["w"]].tail(1), means.loc[record["w"] :].head(1)])
        for key, values in adjacent_means.items():
            assert values.min() - 1e-9 <= record[key] <= values.max() + 1e-9


def test_gallery_has_recommended_weight_and_class_names(page, finished_study):
    w = read_verdict(finished_study)["best"]["w"]
    assert page.inner_text("#recommended figcaption").startswith(f"w={w:g}, ")
    assert page.inner_text("#strip .best") == f"w={w:g}"
    for selector in ("#recommended", "figure:has(#generated-a)", "figure:has(#generated-b)"):
        assert page.locator(f"{selector} .classes span").all_inner_texts() == list("0123456789")


def test_every_score_has_floor_and_description(page):
    rows = [row.locator("td").all_inner_texts() for row in page.locator("#scores tbody tr").all()]

    assert {"FD-classifier", "Accuracy", "KD-classifier", "Recall"} <= {row[0] for row in rows}
    for _, _, floor, description in rows:
        assert np.isfinite(float(floor))
        assert description.endswith(".")


def test_isolated_curve_shows_only_its_weight_labels_and_all_of_them(page):
    labels = "document.querySelectorAll('#trade-off-0 .textpoint text')"
    legend_entry = page.locator("#trade-off-0 .legend .traces").nth(2)
    colour = legend_entry.locator(".scatterpts").evaluate("point => point.style.fill")

    legend_entry.locator(".legendtoggle").dblclick()
    page.wait_for_function(f"[...{labels}].every(label => label.style.fill == '{colour}')")
    page.wait_for_function(f"[...{labels}].map(label => label.textContent).join() == 'w=0,w=1,w=2'")

    assert re.findall(r">(w=\d)<", download_text(page, "[data-svg=trade-off-0]")) == ["w=0", "w=1", "w=2"]


def test_gallery_panes_share_weight_when_variant_changes(page):
    def get_image_sources():
        return {page.get_attribute(f"#generated-{pane}", "src") for pane in "ab"}

    image_sources = set()
    for slider_position in (2, 1, 0):
        page.locator("#weight").fill(str(slider_position))
        image_sources |= get_image_sources()

    page.select_option("#setting-a", index=3)
    assert all(page.inner_text(f"#caption-{pane}").startswith("w=0, seed 0") for pane in "ab")
    assert len(image_sources | get_image_sources()) == 3 * 2 + 1

    page.select_option("#setting-b", index=3)
    assert len(get_image_sources()) == 1


@pytest.fixture(scope="module")
def phone_page(browser, finished_study):
    """The report of `finished_study` on a touch screen that is 390 pixels wide."""
    options = {"browser": browser, "has_touch": True, "is_mobile": True}
    with open_report_in_browser(finished_study / "report.html", 390, **options) as (shared_page, errors):
        yield shared_page
        assert errors == []


def get_axis_ranges(page):
    return page.locator("#trade-off-0").evaluate("chart => [chart.layout.xaxis.range, chart.layout.yaxis.range]")


@pytest.mark.slow
def test_tap_on_point_shows_its_scores_without_zooming_on_phone(phone_page, finished_study):
    phone_page.locator("#trade-off-0").scroll_into_view_if_needed()
    initial_ranges = get_axis_ranges(phone_page)
    box = phone_page.locator("#trade-off-0 .scatterlayer .point").last.bounding_box()  # The ring of the verdict.

    phone_page.touchscreen.tap(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)

    tooltip = phone_page.locator("#trade-off-0 .hovertext").text_content()
    assert f"w={read_verdict(finished_study)['best']['w']:g}," in tooltip
    assert get_axis_ranges(phone_page) == initial_ranges
    assert not phone_page.locator("#trade-off-0 .modebar").is_visible()


@pytest.mark.slow
def test_swipe_over_chart_scrolls_page_without_zooming_on_phone(phone_page):
    phone_page.locator("#trade-off-0").scroll_into_view_if_needed()
    plot_area = phone_page.locator("#trade-off-0 .nsewdrag").bounding_box()
    initial_scroll = phone_page.evaluate("scrollY")
    initial_ranges = get_axis_ranges(phone_page)

    session = phone_page.context.new_cdp_session(phone_page)
    for event_type, distance in (("touchStart", 0), ("touchMove", 60), ("touchMove", 130), ("touchMove", 200)):
        touch_point = {"x": plot_area["x"] + 100, "y": plot_area["y"] + 300 - distance}
        session.send("Input.dispatchTouchEvent", {"type": event_type, "touchPoints": [touch_point]})
    session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})

    phone_page.wait_for_function(f"scrollY > {initial_scroll + 100}")
    assert get_axis_ranges(phone_page) == initial_ranges


@pytest.mark.slow
def test_sandboxed_iframe_displays_summary_instead_of_downloading(browser, finished_study):
    shutil.copy(finished_study / "report.html", ".")
    outer_path = Path("outer.html").absolute()
    outer_path.write_text('<iframe src="report.html" sandbox="allow-scripts" width="900" height="800"></iframe>')

    with open_browser_page(browser=browser, offline=True) as page:
        page.goto(outer_path.as_uri())
        frame = page.frame_locator("iframe")
        frame.locator("[data-svg=trade-off-0][hidden]").wait_for(state="attached")
        frame.locator("[data-file='summary.md']").dispatch_event("click")
        assert frame.locator("#export").text_content() == (finished_study / "summary.md").read_text()


@pytest.mark.slow
def test_failed_cells_and_all_caveats_are_in_report_and_summaries(browser, cli, monkeypatch):
    generate_samples = FlowEvaluationTask.generate_samples

    def generate_diverging_samples(task, *arguments):
        return generate_samples(task, *arguments)._replace(is_finite=task.w < 3)

    monkeypatch.setattr(FlowEvaluationTask, "generate_samples", generate_diverging_samples)
    overrides = ["sample.w=[1,2,3,4,5]", "sweep.p=[0.1,0.2]", "score.features=[classifier,raw]"]
    cli("sweep", *TINY_SETTINGS, *overrides, "out=out", status=1)

    text = assert_report_fits("out/report.html", browser=browser)
    assert "Unfinished work" in text
    assert "12 cell(s)" in text

    analysis = Analysis.from_studies([StudyResults.from_store(Store("out"))])
    caveats = [describe_selection_rule(analysis.verdict), *list_ranking_notes(analysis.verdict)]
    for messages in collect_notices(analysis).values():
        caveats.extend(messages)
    assert len(caveats) > 12 + 4
    for name in ("summary.md", "summary.tex"):
        summary_words = extract_words(Path("out", name).read_text().replace(r"\allowbreak{}", ""))
        assert [caveat for caveat in caveats if extract_words(caveat) not in summary_words] == []


@pytest.mark.slow
def test_table_report_omits_study_only_terms(browser, cli):
    cli("report", REFERENCE_DIRECTORY / "ho_salimans_imagenet64.csv", "out=out")
    text = assert_report_fits("out/report.html", browser=browser)

    # The terms are those of the templates, so a reworded template cannot make this test vacuous.
    template_text = "".join(path.read_text() for path in TEMPLATE_DIRECTORY.glob("*.html"))
    for term in ("judge", "noise", "Bars", "hollow", "floor", "cell", "Confirmation"):
        assert term in template_text
        assert term not in text


@pytest.mark.slow
def test_thirty_curves_fit_phone_width(browser, cli):
    rng = np.random.default_rng(0)
    rows = []
    for level, schedule, seed, w in product(range(1, 11), ["linear", "cosine", "linear_vp"], range(3), [1, 1.5, 2, 3]):
        accuracy = 1 - (0.1 + level / 100) / w**2
        fid = 5 + level / 5 + 4 * (w - 1.6) ** 2 + rng.normal(0, 0.2)
        rows.append({"p": level / 20, "schedule": schedule, "seed": seed, "w": w, "accuracy": accuracy, "fid": fid})
    pd.DataFrame(rows).to_csv("table.csv", index=False)
    cli("report", "table.csv")

    assert_report_fits("report.html", browser=browser)
    with open_report_in_browser("report.html", PHONE_WIDTH, browser=browser) as (page, errors):
        assert page.evaluate("document.documentElement.scrollWidth") == PHONE_WIDTH
        assert page.locator("#trade-off-0 .legend .traces").count() <= 12
        assert page.locator("#trade-off-0 .nsewdrag").bounding_box()["height"] > 350
        assert page.locator("#ranking tbody tr").count() == 30
        overflow_script = "box => [box.scrollWidth - box.clientWidth, box.scrollHeight - box.clientHeight]"
        assert page.locator("#ranking .scroll").evaluate(overflow_script) == [0, 0]
        assert errors == []


@pytest.mark.slow
def test_long_variant_names_fit_phone_width(browser, cli):
    names = [f"a wide U-Net with attention at every level, trained for {days} days" for days in range(2, 9)]
    rows = [
        {"model": name, "w": w, "fid": 3 + index + w, "accuracy": w / 3}
        for (index, name), w in product(enumerate(names), (1, 2))
    ]
    pd.DataFrame(rows).to_csv("table.csv", index=False)
    cli("report", "table.csv")

    with open_report_in_browser("report.html", PHONE_WIDTH, browser=browser) as (page, errors):
        legend = page.locator("#trade-off-0 .legend .bg").bounding_box()
        for name in names:
            entry = page.locator("#trade-off-0 .legendtext", has_text=name).bounding_box()
            assert entry["x"] + entry["width"] <= min(PHONE_WIDTH, legend["x"] + legend["width"])
            assert legend["y"] <= entry["y"] <= legend["y"] + legend["height"] - entry["height"]
        assert page.locator("#trade-off-0 .nsewdrag").bounding_box()["height"] > 350
        assert page.locator("#ranking tbody td").first.bounding_box()["height"] < 50  # The name has two lines.
        assert errors == []


@pytest.mark.slow
def test_study_class_and_method_names_are_not_interpreted_as_markup(browser, cli):
    images, labels = build_two_class_images(40)
    source = write_npz(images, np.array([MARKUP_NAME, "b"])[labels])
    guidance = "sample.guidance=[apg, {name: cfg, label: '" + MARKUP_NAME + "'}]"
    cli("sweep", f"data.source={source}", *TINY_SETTINGS, guidance, f"name={MARKUP_NAME}", "out=out")

    with open_report_in_browser("out/report.html", browser=browser) as (page, errors):
        assert page.inner_text("h1") == MARKUP_NAME
        assert MARKUP_NAME in page.locator("#trade-off-0 .legend").text_content()
        assert MARKUP_NAME in page.locator("#classes").text_content()
        assert page.locator("img[src=x]").count() == 0
        assert errors == []
    assert set(pd.read_csv("out/results.csv").guidance) == {"apg", f"'{MARKUP_NAME}"}
    assert r"\& 50\% \textbackslash{}input\{x\} \$\_ \textbar{}" in Path("out/summary.tex").read_text()
    assert r"\<img" in Path("out/summary.md").read_text()

    # Reading the table back removes the apostrophe that prevents formula evaluation in spreadsheets.
    cli("report", "out/results.csv", "out=rebuilt")
    verdict = read_verdict("rebuilt")
    assert MARKUP_NAME in {entry["guidance"] for entry in (verdict["best"], *verdict["ties"], *verdict["others"])}
