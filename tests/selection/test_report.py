"""What the report shows at a glance, in a real browser, and selections across sources or without the models."""

import json
import shlex
import shutil
from itertools import combinations
from pathlib import Path

import pytest
from typer.testing import CliRunner

from olive_ext.cli.main import app
from olive_ext.common.units import MIB
from olive_ext.errors import OliveExtError
from support.footprints import node, record, stand_in

EXAMPLES = Path(__file__).parents[2] / "footprints/examples"
BOXES = "all => all.map(one => one.getBoundingClientRect().toJSON())"


def invoke(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False).stdout


def opened(page, *options, width=1280):
    invoke("report", *options)
    page.set_viewport_size({"width": width, "height": 800})
    page.goto(Path("report.html").absolute().as_uri())
    return page.locator("section")


def test_kl_ranks_nothing_across_sources():
    record(node("near", 900, 0.01, 50), node("beaten", 950, 0.02, 40), source="a/tiny")
    record(node("far", 800, 0.3, 10), node("larger", 990, 0.2, 9), source="b/huge")
    found = json.loads(invoke("select", "--source", "any", "--json"))
    rows = [(one["source"], one["label"], one["on_frontier"]) for one in found["candidates"]]
    assert rows == [
        ("b/huge", "far", True),
        ("a/tiny", "near", True),
        ("a/tiny", "beaten", False),
        ("b/huge", "larger", True),
    ]
    header, first = (line.split() for line in invoke("select", "--source", "any").splitlines()[1:3])
    assert header[:2] == ["source", "candidate"] and first[1:3] == ["b/huge", "far"]
    assert "lowest size" in found["reason"] and "a/tiny: near" in invoke("select", "--source", "any", "--max-kl", 0.1)
    with pytest.raises(OliveExtError, match="cannot rank models of different sources"):
        invoke("select", "--source", "any", "--prefer", "quality")


def test_select_names_the_best_that_is_gone():
    with pytest.raises(
        OliveExtError, match=r"best by its figures is 'unquantized'.*olive-ext run llama_v2_search -m Hug"
    ):
        invoke("select", EXAMPLES, "--provider", "cpu")
    record(node("gone", 9, 0.1), node("here", 9, 0.2))
    shutil.rmtree("models/gone")
    assert "'gone' would be better, and needs a rebuild" in invoke("select")


@pytest.mark.slow
def test_the_reports_commands_fetch_its_picks(page):
    record(node("big", 500 * MIB, 0.01), node("small", 90 * MIB, 0.2))
    record(node("other", 80 * MIB, 0.1), source="b/my model", machine="m2", time=2e9)
    for options, picks in (((), ["other", "small"]), (("--source", "any", "--machine", "any"), ["other"])):
        sections = opened(page, "--max-size", "100MiB", *options)
        for section, pick in zip(sections.all(), picks, strict=True):
            invoke(*shlex.split(section.locator("pre").text_content())[1:])
            assert Path("best/model.onnx").read_text() == pick and pick in section.locator(".verdict h3").inner_text()
    assert not page.get_by_text("Trends").count()


def test_the_examples_show_the_pick_the_budget_and_the_trade_off(page):
    for width in (1280, 390):
        section = opened(page, EXAMPLES, "--provider", "cpu", "--max-size", "130MiB", width=width)
        assert (
            section.locator(".verdict h3").inner_text() == "Pick: 4-bit, blocks of 32, 8-bit self_attn needs a rebuild"
        )
        assert section.locator("pre").first.text_content().startswith("olive-ext run llama_v2_search -m HuggingFaceTB/")
        chart = section.locator(".chart").first
        assert chart.bounding_box()["y"] < 600 and chart.locator(".annotation").count() == 7
        line = chart.locator(".shapelayer path").first.bounding_box()
        sides = [box["x"] < line["x"] for box in chart.locator(".point").evaluate_all(BOXES)]
        assert (sides.count(True), sides.count(False)) == (6, 2)  # five that fit, and the pick's ring
        assert "Kullback-Leibler" in section.inner_text() and "0.0759" in section.locator("tr.picked").inner_text()


def test_long_labels_on_a_phone(page):
    paths = [stand_in(str(number)) for number in range(9)]
    for day in range(3):
        label = "4-bit, calibrated on {}_" + "a_long_name_" * 5
        record(
            *(
                node(label.format(n), (900 + n) * MIB, 0.2 / (n + day + 1), 40 - n, path=path)
                for n, path in enumerate(paths)
            ),
            time=1e9 + day * 86_400,
        )
    opened(page, width=390)
    assert page.evaluate("document.documentElement.scrollWidth") == 390 and page.get_by_text("KL by run").count() == 1
    assert not page.locator("td").evaluate_all("all => all.filter(one => one.scrollWidth > one.clientWidth).length")
    chart = page.locator(".chart").first
    names = chart.locator(".annotation-text").evaluate_all(BOXES)
    assert len(names) == 9 and all(box["left"] >= 0 and box["right"] <= 390 for box in names)
    for a, b in combinations(names, 2):
        assert a["right"] <= b["left"] or b["right"] <= a["left"] or a["bottom"] <= b["top"] or b["bottom"] <= a["top"]

    touch = page.context.new_cdp_session(page)
    touch.send("Emulation.setTouchEmulationEnabled", {"enabled": True})
    page.reload()
    ranges = "chart => [chart.layout.xaxis.range, chart.layout.yaxis.range]"
    before, y = chart.evaluate(ranges), chart.bounding_box()["y"] + 200
    for kind, step in (("touchStart", 0), *(("touchMove", step) for step in range(1, 9))):
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": 200 + step, "y": y - 20 * step}]})
    touch.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    page.wait_for_timeout(200)
    assert page.evaluate("scrollY") > 50 and chart.evaluate(ranges) == before
