"""The pictures of a plan, as Chromium and Graphviz show them. Both must be on the path."""

import json
import os
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import onnx
import pytest
from onnx import TensorProto, helper
from playwright.sync_api import sync_playwright

ROOT = Path(__file__).parents[2]
EINFUSE = os.environ.get("EINFUSE", ROOT / "target/debug/einfuse")
MARKUP = '<img src=x>"\\N&lt;]]>'
LAYERS = 5


def plan(model, format):
    return subprocess.run([EINFUSE, "plan", model, "--format", format], check=True, capture_output=True).stdout


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Layers of attention and then a small softmax that stays unfused, with markup and control codes in every name."""
    nodes = []

    def node(operator, *inputs, **attributes):
        name = f"\x1b[2J\n\uffff{len(nodes)}{MARKUP}"
        nodes.append(helper.make_node(operator, inputs, [name], name=name, **attributes))
        return name

    x = MARKUP
    for _ in range(LAYERS):
        scores = node("MatMul", x, node("Transpose", x))
        x = node("MatMul", node("MatMul", node("Softmax", scores), x), "w")
    y = node("MatMul", node("Softmax", node("MatMul", x, node("Transpose", x)), axis=0), x)

    def tensor(name, *shape):
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)

    graph = helper.make_graph(nodes, "layers", [tensor(MARKUP, 40, 16), tensor("w", 16, 16)], [tensor(y, 40, 16)])
    path = tmp_path_factory.mktemp("picture") / "<b>.onnx"
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), path)
    return path


@pytest.fixture(scope="module")
def browser():
    chromium = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    assert chromium, "install Chromium"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(browser, model):
    path = model.with_name("plan.html")
    path.write_bytes(plan(model, "html"))
    page = browser.new_page(viewport={"width": 1500, "height": 900})
    complaints = []
    page.on("console", lambda message: complaints.append(message.text))
    page.on("request", lambda request: request.url == path.as_uri() or complaints.append(request.url))
    page.goto(path.as_uri())
    yield page
    assert complaints == []
    page.close()


def test_repeated_layers_fold_and_unfold(page, model):
    attentions = page.locator(".step[data-kind=attention]:visible")
    assert attentions.count() == 1
    assert f"{LAYERS - 1} more times" in page.locator(".fold:visible").text_content()
    page.get_by_label("Fold repeated layers").uncheck()
    assert attentions.count() == LAYERS
    assert page.locator(".step:visible").count() == len(json.loads(plan(model, "json"))["steps"])


def test_a_step_opens_with_its_code_and_rules(page):
    assert page.locator(".panel:visible").count() == 0
    page.locator(".step[data-kind=attention]:visible rect").click(position={"x": 4, "y": 4})
    panel = page.locator(".panel:visible")
    assert "softmax(score)" in panel.locator("pre").text_content()
    assert "rules" in panel.locator("dt").all_text_contents()
    panel.get_by_text("Close").click()
    assert panel.count() == 0


def test_the_reasons_and_the_arena_are_shown(page, model):
    assert "runs over queries" in page.locator("aside article").first.text_content()
    assert page.locator(".node:visible", has_text="not fused").count() == 1
    buffers = [buffer for buffer in json.loads(plan(model, "json"))["buffers"] if buffer["place"] == "arena"]
    assert page.locator(".buffer:visible").count() == len(buffers) > 0


def test_names_stay_text_in_the_page(page):
    assert page.locator("img, b, script").count() == 0
    assert page.locator("h1").text_content().endswith("<b>.onnx")
    assert MARKUP in page.locator(".node:visible text").first.text_content()


@pytest.mark.parametrize("format", ["svg", "dot"])
def test_names_stay_text_in_a_drawing(model, format):
    drawing = plan(model, format)
    if format == "dot":
        drawing = subprocess.run(["dot", "-Tsvg"], input=drawing, check=True, capture_output=True).stdout
    elements = list(ElementTree.fromstring(drawing).iter())
    assert not any(element.tag.endswith("img") for element in elements)
    assert MARKUP in [element.text for element in elements]


def test_the_readme_shows_the_current_picture():
    command = [EINFUSE, "plan", "examples/attention.ein", "--target", "sm_90", "--precision", "bf16", "--format", "svg"]
    drawn = subprocess.run(command, cwd=ROOT, check=True, capture_output=True).stdout
    assert drawn == (ROOT / "docs/attention.svg").read_bytes()
