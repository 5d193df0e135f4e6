"""select and report, on footprints of ours and of Olive's."""

import json
import os
import re
import shutil
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

from olive_ext.cli.main import app
from olive_ext.common.units import GIB, MIB
from olive_ext.errors import OliveExtError
from olive_ext.hardware.gpus import Gpu
from olive_ext.selection.choosing import undominated
from olive_ext.selection.reading import read_footprints
from support.decoding import session
from support.footprints import node, record, stand_in
from support.machines import pretend_gpus
from support.workflows import command, saved

ROOT = Path(__file__).parents[2]


def select(*options, path="footprints"):
    result = CliRunner().invoke(app, ["select", str(path), "--json", *map(str, options)], catch_exceptions=False)
    return json.loads(result.stdout)


def picked(*options, **where):
    return select(*options, **where)["pick"]["label"]


@pytest.fixture
def four():
    return record(
        node("big", 500 * MIB, 0.001, 50, GIB),
        node("middle", 120 * MIB, 0.05, 200, 300 * MIB),
        node("small", 90 * MIB, 0.2, 190, 250 * MIB),
        node("beaten", 125 * MIB, 0.06, 199, 310 * MIB),
    )


@pytest.mark.parametrize(
    ("options", "label"),
    [
        ((), "big"),
        (("--max-size", "130MiB"), "middle"),
        (("--max-size", "120MiB"), "middle"),
        (("--max-size", "120MB"), "small"),
        (("--max-memory", "0.3 GB"), "small"),
        (("--prefer", "speed"), "middle"),
        (("--prefer", "size"), "small"),
        (("--prefer", "size", "--max-kl", 0.1), "middle"),
        (("--min-speed", 100), "middle"),
    ],
)
def test_picks(four, options, label):
    found = select(*options)
    assert found["pick"]["label"] == label and label in found["reason"]
    assert {one["label"] for one in found["candidates"] if one["on_frontier"]} == {"big", "middle", "small"}


def test_nothing_fits(four):
    done = command("olive-ext", "select", "--max-size", "100MiB", "--max-kl", 0.055, "-o", "best")
    assert done.returncode == 1 and not Path("best").exists()
    assert "nearest miss is 'middle': size 120.0 MiB is over 100.0 MiB" in done.stderr and "* " in done.stdout


@pytest.mark.parametrize("seed", range(12))
def test_the_frontier_equals_its_definition(seed):
    random = np.random.default_rng(seed)
    scores = random.integers(0, random.choice([3, 40]), (random.choice([1, 30, 1300]), seed % 4 + 1)).astype(float)
    scores[random.random(scores.shape) < 0.05] = -np.inf
    expected = [not ((scores >= row).all(1) & (scores > row).any(1)).any() for row in scores]
    assert undominated(scores).tolist() == expected


def test_an_absent_figure_never_decides():
    absent = {"tokens_per_second": "There is no DirectML."}
    record(
        node("untimed", 1, 0.01, absent=absent), node("unscored", 2, None, 99), node("broken", 1, 0, 999, failure="x")
    )
    assert (picked(), picked("--prefer", "speed")) == ("untimed", "unscored")
    for options in (("--min-speed", 1), ("--max-memory", "9GB"), ("--fit",), ("--prefer", "speed", "--max-kl", 9)):
        with pytest.raises(OliveExtError, match="was not measured"):
            select(*options)


def test_fit_takes_the_gpu_at_a_context(monkeypatch):
    def sized(label, weights, kl):
        needs = {"weights": weights, "cache": MIB, "activations": 0, "scores": 0}
        return node(label, weights, kl, memory=weights, needs=needs, context=8192, timed_context=192)

    record(sized("8-bit", 7 * GIB, 0.01), sized("4-bit", 3 * GIB, 0.05), provider="DmlExecutionProvider")
    pretend_gpus(monkeypatch, Gpu(0, "AMD", "Radeon", 8 * GIB, None))
    assert (picked("--fit"), picked("--fit", "--context", 512)) == ("4-bit", "8-bit")
    assert select("--fit")["pick"]["estimates"] == ["memory_bytes"] and "Radeon" in select("--fit")["reason"]
    with pytest.raises(OliveExtError, match="Nothing fits"):
        select("--fit", "--context", 8000)
    pretend_gpus(monkeypatch)
    with pytest.raises(OliveExtError, match="no GPU for DirectML"):
        select("--fit")


@pytest.mark.parametrize(
    ("key", "other", "name"),
    [("source", "b/other", "other"), ("machine", "m2", "m2"), ("provider", "DmlExecutionProvider", "dml")],
)
def test_nothing_is_compared_by_accident(four, key, other, name):
    record(node("stranger", 1, 0.0001), time=2e9, **{key: other})
    with pytest.raises(OliveExtError, match=f"more than one {key}"):
        select()
    assert picked(f"--{key}", name) == picked(f"--{key}", "any") == "stranger"
    assert picked(f"--{key}", {"source": "a/model", "machine": "m1", "provider": "cpu"}[key]) == "big"


def test_the_latest_revision_text_and_measurement_count(four):
    record(node("big", 1, 0.3, text="t1"), node("other text", 1, 0.0, text="t0"), revision="r2", time=2e9)
    record(node("big", 1, 0.4, text="t1"), revision="r2", time=3e9)
    record(node("big", 1), revision="r2", time=4e9)
    found = select()
    assert found["pick"]["figures"]["kl"] == 0.4 and len(found["candidates"]) == len(found["notes"]) == 2
    assert select("--source", "a/model@r1")["pick"]["figures"]["kl"] == 0.001


@pytest.mark.parametrize("damage", ["gone", "edited", "rebuilt", "file gone"])
def test_files_that_are_gone_or_changed_are_not_handed_over(four, damage):
    if damage == "edited":
        Path("models/big/model.onnx").write_text("BIG")
    elif damage == "file gone":
        Path("models/big/model.onnx").unlink()
    else:
        shutil.rmtree("models/big")
        if damage == "rebuilt":
            stand_in("another").rename("models/big")
    found = select("-o", "best")
    assert found["pick"]["label"] == Path("best/model.onnx").read_text() == "middle"
    assert found["candidates"][0]["misses"] and not found["candidates"][0]["on_frontier"]


def test_a_project_can_be_moved_and_read_from_anywhere(four, tmp_path):
    assert tmp_path.name not in four.read_text()
    Path("moved").mkdir()
    for name in ("models", "footprints"):
        Path(name).rename(f"moved/{name}")
    assert Path(select(path="moved/footprints")["pick"]["path"]) == Path("moved/models/big")


def test_stored_footprints_stay_readable():
    from olive.engine.footprint import Footprint

    (old,) = read_footprints([ROOT / "tests/data/footprint_format_1.json"])
    assert old.run.version.startswith("12fd25f7") and old.figures["size_bytes"] // MIB == 91
    for example in (ROOT / "footprints/examples").glob("*.json"):
        assert Footprint.from_file(example).nodes and read_footprints([example])
        assert not re.search(r'"(/(?!lm_head)|[A-Z]:)', example.read_text())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:99], "not valid JSON"),
        (lambda text: text.replace('"format": 2', '"format": 3'), "newer olive-ext"),
        (lambda text: text.replace('"kl": 0.05', '"kl": "low"'), "is damaged"),
        (lambda text: text.replace('"parent_model_id": null', '"parent_model_id": "big"'), "their own ancestors"),
    ],
)
def test_a_bad_footprint_is_named(four, change, message):
    four.write_text(change(four.read_text()))
    with pytest.raises(OliveExtError, match=message):
        select()


def one_product(path):
    weight = onnx.numpy_helper.from_array(np.random.default_rng(0).normal(size=(256, 256)).astype("f"), "w")
    nodes = [onnx.helper.make_node("MatMul", ["x", "w"], ["z"], "product"), onnx.helper.make_node("Relu", ["z"], ["y"])]
    x, y = (onnx.helper.make_tensor_value_info(name, 1, [1, 256]) for name in "xy")
    graph = onnx.helper.make_graph(nodes, "graph", [x], [y], [weight])
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 21)], ir_version=10)
    onnx.save(model, path, save_as_external_data=True, location="weights.bin")


@pytest.mark.slow
def test_stock_olives_footprint_and_the_goal_that_it_ignored():
    def workflow(kind, value):
        size = {"name": "bytes", "priority": 2, "goal": {"type": kind, "value": value}}
        metrics = [{"name": "latency", "type": "latency", "sub_types": [{"name": "avg", "priority": 1}]}]
        metrics.append({"name": "disk", "type": "size_on_disk", "sub_types": [size]})
        return saved(
            {
                "input_model": {"type": "OnnxModel", "model_path": "source", "onnx_file_name": "m.onnx"},
                "passes": {"q": [{"type": "OnnxBlockWiseRtnQuantization", "bits": bits} for bits in (4, 8)]},
                "evaluator": {"type": "OnnxEvaluator", "metrics": metrics},
                "search_strategy": {"execution_order": "joint", "sampler": "sequential"},
                "output_dir": "stock",
            }
        )

    one_product("source/m.onnx")
    assert command("olive", "run", "--config", workflow("threshold", 10)).returncode == 0
    assert picked("--prefer", "size", "-o", "best", path="stock").endswith("bits=4")
    assert select("--prefer", "speed", path="stock")["reason"].count("lowest latency-avg")
    with pytest.raises(OliveExtError, match=r"disk-bytes .* is over 10"):
        select("--prefer", "speed", "--workflow", "workflow.json", path="stock")
    assert picked("--prefer", "speed", "--workflow", workflow("percent-min-improvement", 80), path="stock")[-1] == "4"
    shutil.rmtree(".olive-cache")
    assert session("best").run(None, {"x": np.ones((1, 256), "f")})[0].shape == (1, 256)


def test_olive_0_5s_layout():
    def old(identity, parent, accuracy, **options):
        path = Path("cache/models", identity, "output_model/model.onnx").absolute()
        one_product(path)
        config = {"model_path": str(path), "onnx_file_name": None, "use_ort_extensions": False, "hf_config": None}
        value = {"accuracy-accuracy_score": {"value": accuracy, "priority": 1, "higher_is_better": True}}
        return identity, {
            "parent_model_id": parent,
            "model_id": identity,
            "model_config": {"type": "ONNXModel", "config": config},
            "from_pass": identity.split("_")[1],
            "pass_run_config": options,
            "metrics": {"value": value, "if_goals_met": accuracy < 0.99},
            "end_time": time.time(),
        }

    root = {"abc": {"parent_model_id": None, "model_id": "abc", "model_config": None, "metrics": None}}
    nodes = dict(old(f"{n}_OnnxQuantization", "abc", score, mode=n) for n, score in enumerate((0.7, 0.9, 0.995)))
    Path("footprints").mkdir()
    saved(root | nodes, "footprints/llama_v2_gpu-dml_footprints.json")
    saved(nodes, "footprints/llama_v2_gpu-dml_pareto_frontier_footprints.json")
    found = select("-o", "best")
    assert (found["pick"]["label"], found["provider"]) == ("OnnxQuantization mode=1", "DmlExecutionProvider")
    assert len(found["candidates"]) == 3 and found["pick"]["figures"]["size_bytes"] > 256 * 256 * 4
    os.utime("cache/models/1_OnnxQuantization/output_model/weights.bin", (time.time() + 60,) * 2)
    assert picked().endswith("mode=0")
    shutil.rmtree("cache")
    assert session("best").get_inputs()[0].name == "x"


def test_the_report_in_a_browser(four, page):
    hostile = "</script><img src=x onerror=alert(1)><a href='x'>"
    record(node("middle", 121 * MIB, 0.04, 210, 300 * MIB), node(hostile, 9, 0.9, path=stand_in("odd")), time=2e9)
    record(node("elsewhere", 1), source="b/other")
    Path("mine.html").write_text("<p>Notes")
    assert command("olive-ext", "report", "-o", "mine.html").returncode == 1
    assert command("olive-ext", "report", "footprints", "--max-size", "130MiB", "-o", "out/r.html").returncode == 0
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    page.goto(Path("out/r.html").absolute().as_uri())
    section = page.locator("section").first
    assert len(requested) == 1 and page.locator("section").count() == 2 and not page.locator("img, a").count()
    assert "middle" in section.locator("tr.picked").inner_text() and section.locator(".chart .main-svg").count() >= 7
    frontier = section.locator(".chart").first.evaluate("chart => chart.data")
    assert [(trace["name"], trace["x"]) for trace in frontier][::2] == [("others", [125]), ("pick", [121])]
    trend = section.locator("figure", has_text="KL by run").locator(".chart").evaluate("chart => chart.data[0]")
    assert (trend["name"], trend["y"]) == ("middle", [0.05, 0.04])

    def sorted_by(title):
        section.get_by_role("button", name=title).click()
        return section.locator("tbody td:first-child").all_inner_texts()

    assert sorted_by("size") == [hostile, "small", "middle", "beaten", "big"]
    sorted_by("tokens/s")
    assert sorted_by("tokens/s") == ["middle", "beaten", "small", "big", hostile]
