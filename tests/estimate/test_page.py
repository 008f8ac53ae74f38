"""The interactive page in a real browser, against the Python figures."""

import json
import math
import random
import shutil
from dataclasses import asdict, dataclass, replace
from importlib import resources

import pytest
from typer.testing import CliRunner

from despina.cli.commands import app
from despina.core.errors import InternalError
from despina.estimate import GPUS, PRECISIONS, PRESETS, custom_gpu, estimate, to_html, to_json
from despina.estimate.formulas.units import duration, figure, size
from despina.estimate.page.javascript import translate
from despina.estimate.precisions import KV_PRECISIONS

OPENING = estimate("llama-3.3-70b", gpu="h100", precision="fp8", tp=2, batch=32)


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (program := next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)):
        pytest.skip("needs Chromium")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program)


@pytest.fixture
def open_page(browser, tmp_path):
    """Opens an estimate's page. The test fails if the page logs anything, or asks for anything but itself."""
    page, events, file = browser.new_page(), [], tmp_path / "estimate.html"
    page.on("pageerror", events.append)
    page.on("console", lambda message: events.append(message.text))
    page.on("request", lambda request: request.url == file.as_uri() or events.append(request.url))

    def open_page(result):
        file.write_text(to_html(result), encoding="utf-8")
        page.goto(file.as_uri())
        return page

    yield open_page
    page.close()
    assert not events


def assert_same(found, expected, where="result"):
    if isinstance(expected, dict):
        assert found.keys() == expected.keys(), where
        for key in expected:
            assert_same(found[key], expected[key], f"{where}.{key}")
    elif isinstance(expected, list | tuple):
        assert len(found) == len(expected), where
        for index, pair in enumerate(zip(found, expected)):
            assert_same(*pair, f"{where}[{index}]")
    elif isinstance(expected, float):
        assert math.isclose(found, expected, rel_tol=1e-9), where
    else:
        assert found == expected, where


def assert_shows(page, result):
    shown = page.inner_text("#results")
    words = [result.verdict, result.summary, *result.advice, *result.notes, size(result.memory.kv_cache)]
    if result.timing:
        words += [figure(result.output_tokens_per_s), duration(result.timing.per_token_s)]
    assert not [word for word in words if word not in shown]
    assert_same(json.loads(page.evaluate("JSON.stringify(latest)")), asdict(result))


def test_every_figure_and_sentence_equals_pythons_over_many_settings(open_page):
    rng = random.Random(1)
    questions = [
        {
            "model": rng.choice(list(PRESETS)),
            "gpu": rng.choice(list(GPUS)),
            "precision": rng.choice(list(PRECISIONS)),
            "kv_precision": rng.choice([None, None, *KV_PRECISIONS]),
            "other_precision": rng.choice(["bf16", "q8_0"]),
            "all_reduce": rng.choice(["auto", "ring", "tree"]),
            "tp": rng.choice([1, 2, 4, 8, 16, 32]),
            "batch": rng.choice(["max", 1, round(2 ** rng.uniform(0, 10))]),
            "input_len": round(2 ** rng.uniform(0, 17)),
            "output_len": round(2 ** rng.uniform(0, 13)),
        }
        for _ in range(120)
    ]
    through_the_controls = """(questions) => JSON.stringify(questions.map(({ model, gpu, tp, batch, ...rest }) => {
        const values = {
            ...rest,
            model: models.findIndex((other) => other.name === model),
            gpu: gpus.findIndex((other) => other.name === gpu),
            batch: batch === "max" ? 1 : batch,
        };
        for (const [id, value] of Object.entries(values)) byId(id).value = value ?? "";
        byId("fill_memory").checked = batch === "max";
        offerTps(tp);
        update();
        return [latest, /NaN|undefined|Infinity/.test(byId("results").innerHTML)];
    }))"""
    answers = json.loads(open_page(OPENING).evaluate(through_the_controls, questions))
    for question, (answer, is_garbled) in zip(questions, answers, strict=True):
        assert_same(answer, asdict(estimate(**question)), str(question))
        assert not is_garbled, question
    assert len({answer["verdict"] for answer, _ in answers}) == 5


def test_using_the_controls(open_page):
    page = open_page(OPENING)
    assert_shows(page, OPENING)
    assert page.locator("#roofline circle").count() == 4 and page.locator("#scaling circle").count() == 4
    widths = page.eval_on_selector_all("#memory_bar, #memory_bar i", "all => all.map((one) => one.offsetWidth)")
    assert widths[1] / widths[0] == pytest.approx(OPENING.memory.weights / OPENING.memory.capacity, abs=0.005)

    page.select_option("#model", label="deepseek-r1")
    assert_shows(page, estimate("deepseek-r1", gpu="h100", precision="fp8", tp=2, batch=32))
    page.select_option("#gpu", label="B200, 180 GiB")
    page.select_option("#precision", label="NVFP4")
    page.check("#tp input[value='8']")
    page.check("#fill_memory")
    page.fill("#input_len", "3000")
    page.press("#output_len_slider", "ArrowLeft")
    page.click("summary")
    page.select_option("#link", label="PCIe 5")
    settings = {"precision": "nvfp4", "tp": 8, "batch": "max", "input_len": 3000, "output_len": 512}
    expected = estimate("deepseek-r1", gpu=custom_gpu("b200", link="pcie"), **settings)
    assert_shows(page, expected)
    assert page.input_value("#batch") == str(expected.largest_batch)

    command = page.inner_text("#command").split()[1:]
    assert CliRunner().invoke(app, [*command, "--json"]).stdout.strip() == to_json(expected)

    page.fill("#input_len", "-3")
    assert "input length is -3" in page.inner_text("#problem")
    page.fill("#input_len", "3000")
    assert page.is_hidden("#problem")


@pytest.mark.parametrize(
    "gpu",
    [
        custom_gpu("h100", link="pcie"),
        custom_gpu(vram=20, bandwidth=500, tflops=90, link="nvlink", link_bandwidth=112),
        replace(GPUS["h100"], memory_gib=40),
    ],
    ids=["PCIe", "custom", "replaced"],
)
def test_it_opens_on_what_was_asked(open_page, gpu):
    result = estimate("gpt-oss-20b", gpu=gpu, tp=2, batch="max", kv_precision="fp8", all_reduce="tree")
    page = open_page(result)
    assert_shows(page, result)
    again = CliRunner().invoke(app, [*page.inner_text("#command").split()[1:], "--json"])
    assert json.loads(again.stdout)["output_tokens_per_s"] == result.output_tokens_per_s


def test_names_stay_text_and_a_phone_needs_no_sideways_scrolling(open_page):
    name = "</script><!--<b id='made'>$script ${1} \"&amp;\\ 模型" + "x" * 200
    result = estimate(replace(PRESETS["qwen3-30b-a3b"], name=name, notes=(name,)), gpu="h200", tp=4)
    page = open_page(result)
    assert_shows(page, result)
    assert page.inner_text("h1").startswith(name) and not page.locator("#made").count()
    page.set_viewport_size({"width": 360, "height": 700})
    page.evaluate("() => new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
    assert page.evaluate("document.documentElement.scrollWidth") == 360


@dataclass
class Pair:
    first: float
    second: float = 7


def differs_if_translated_naively(number):
    empty = [item for item in range(3) if item > 5]
    pair = replace(Pair(first=-(number**2)), second=(-number) // 2)
    return [
        empty or "none",
        1 if empty else 0,
        not empty,
        (number - 5) and 3,
        9 > number > 2,
        max([2, 10]),
        pair.second,
    ]


def test_the_translation_keeps_pythons_meaning(browser):
    prelude = resources.files("despina.estimate.page").joinpath("prelude.js").read_text(encoding="utf-8")
    source = (
        f"() => {{ {prelude} {translate([differs_if_translated_naively])} return differs_if_translated_naively(5) }}"
    )
    assert browser.new_page().evaluate(source) == differs_if_translated_naively(5)


def sliced(items):
    return items[1:]


def from_the_end(items):
    return items[-1]


def with_a_method(text):
    return text.upper()


def with_an_unknown_builtin(number):
    return round(number)


def with_a_default(number=1):
    return number


@pytest.mark.parametrize("function", [sliced, from_the_end, with_a_method, with_an_unknown_builtin, with_a_default])
def test_what_cannot_be_translated_is_refused(function):
    with pytest.raises(InternalError, match="cannot be translated"):
        translate([function])
