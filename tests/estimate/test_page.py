"""The interactive page in a real browser, against the Python figures."""

import json
import math
import random
import re
import shutil
from dataclasses import asdict, dataclass, replace
from importlib import resources

import pytest
from typer.testing import CliRunner

from despina.cli.commands import app
from despina.core.errors import InternalError
from despina.estimate import GPUS, PRECISIONS, PRESETS, EstimateError, custom_gpu, estimate, to_html, to_json
from despina.estimate.counts import read_count
from despina.estimate.formulas.units import duration, figure, size
from despina.estimate.page.javascript import translate
from despina.estimate.precisions import KV_PRECISIONS
from despina.estimate.records import Attention, FeedForward, Recurrence, Stored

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
    page.on("request", lambda request: request.url.partition("#")[0] == file.as_uri() or events.append(request.url))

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
        for _ in range(80)
    ]
    by_address = """(questions) => JSON.stringify(questions.map(({ batch, kv_precision, ...rest }) => {
        const fill_memory = batch === "max";
        const given = { ...rest, kv_precision: kv_precision ?? "auto", fill_memory, batch: fill_memory ? 1 : batch };
        history.replaceState(null, "", `#${new URLSearchParams(given)}`);
        followAddress();
        return [latest, /NaN|undefined|Infinity/.test(byId("results").innerHTML)];
    }))"""
    answers = json.loads(open_page(OPENING).evaluate(by_address, questions))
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
    assert_shows(page, estimate("deepseek-r1", gpu="h100", tp=2, batch=32))
    assert "now block FP8, this model's own, and no longer FP8" in page.inner_text("#changes")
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

    page.uncheck("#fill_memory")
    assert page.input_value("#batch") == "32"


def test_back_reload_and_a_shared_link_keep_the_setup(open_page):
    def assert_at(tp, input_len):
        page.wait_for_function(
            "([tp, len]) => latest.setup.tp === tp && latest.setup.input_len === len", arg=[tp, input_len]
        )
        assert (page.input_value("#tp :checked"), page.input_value("#input_len")) == (str(tp), str(input_len))

    page = open_page(OPENING)
    page.check("#tp input[value='4']")
    page.press("#input_len", "End")
    page.keyboard.type("00")
    link = page.url
    page.reload()
    assert_at(4, 100_000)
    page.go_back()
    assert_at(4, 1000)
    page.go_back()
    assert_at(2, 1000)
    assert_shows(page, OPENING)
    page.goto("about:blank")
    page.goto(link)
    assert_shows(page, estimate("llama-3.3-70b", gpu="h100", precision="fp8", tp=4, batch=32, input_len=100_000))

    page.goto(link.replace("gpu=h100", "gpu=constructor").replace("tp=4", "tp=3"))
    assert_at(2, 100_000)
    assert 'does not offer "constructor"' in page.inner_text("#changes")
    assert "does not split over 3" in page.inner_text("#changes")


def test_counts_are_read_as_the_command_reads_them_and_errors_show_at_their_field(open_page):
    def in_python(text):
        try:
            return read_count("it", text)
        except EstimateError:
            return None

    page = open_page(OPENING)
    texts = ["128k", "1M", " 1.5 K ", "100,000", "100 000", "100.000", "1,5k", "0.1k", "1e5", "", "-3", "\u0663", "8kb"]
    assert json.loads(page.evaluate("(texts) => JSON.stringify(texts.map(readCount))", texts)) == [
        *map(in_python, texts)
    ]
    for text, remark in {"100.000": "Write a whole number", "-3": "input length is -3"}.items():
        page.fill("#input_len", text)
        assert remark in page.inner_text("#input_len_remark") and page.is_visible("#problem")
        assert page.locator("[aria-invalid=true]").get_attribute("id") == "input_len"
    page.fill("#input_len", "128k")
    assert "131,072" in page.inner_text("#input_len_remark") and page.is_hidden("#problem")
    assert page.inner_text("#verdict") == "too long"


def test_advice_can_be_followed_with_the_controls(open_page):
    page = open_page(estimate("llama-3.1-405b", gpu="rtx-4090", tp=8))
    count, rate = re.search(r"(\d+) GPUs would fit, and give (\S+)", page.inner_text("#advice")).groups()
    page.check(f"#tp input[value='{count}']")
    assert count == "64" and rate in page.inner_text("#figures")

    page.fill("#input_len", "1M")
    page.fill("#input_len", re.search(r"input length of (\S+) fits", page.inner_text("#advice"))[1])
    assert page.inner_text("#verdict") == "communication-bound"
    assert page.inner_text("#summary").endswith("over PCIe 4.")

    rate = re.search(r"NVLink would give (\S+)", page.inner_text("#advice"))[1]
    page.click("summary")
    page.select_option("#link", "supposed")
    assert rate in page.inner_text("#figures")
    assert rate in CliRunner().invoke(app, page.inner_text("#command").split()[1:]).stdout
    page.select_option("#gpu", "h200")
    assert "link is now NVLink" in page.inner_text("#changes")


def test_no_label_is_cut_off(open_page):
    cut_off = """() => {
        const cut = [], ruler = document.createElement("canvas").getContext("2d");
        document.querySelector("details").open = true;
        for (const gpu of ["h100", "b300", "rtx-4090", "gb10"]) {
            ask({ ...asked, gpu, model: "gpt-oss-20b", tp: "8", fill_memory: "true", input_len: "16" });
            for (const list of document.querySelectorAll("select")) {
                ruler.font = getComputedStyle(list).font;
                for (const { text } of list.options)
                    if (ruler.measureText(text).width > list.clientWidth - 36) cut.push(text);
            }
            for (const label of document.querySelectorAll(".chart text")) {
                const [box, frame] = [label, label.closest("svg")].map((one) => one.getBoundingClientRect());
                const beyond = [frame.left - box.left, box.right - frame.right, frame.top - box.top];
                if (Math.max(...beyond, box.bottom - frame.bottom) > 1.5) cut.push(label.textContent);
            }
        }
        return [...new Set(cut)];
    }"""
    page = open_page(OPENING)
    for width in (1280, 360):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate(cut_off) == []


def test_every_kind_of_layer_is_estimated_as_in_python(open_page):
    heads = {"heads": 32, "kv_heads": 4, "key_dim": 128, "value_dim": 128, "count": 4}
    indexer = {"selected": 256, "index_heads": 8, "index_dim": 64, "index_bits": 8}
    stored = (Stored(part="input", precision="fp8"), Stored(part="output", precision=""))
    kinds = (
        Attention(**heads, **indexer, kv_rank=512, query_rank=256, rope_dim=64, stored=stored),
        Attention(
            **heads, **indexer, window=128, compression=4, overlap=2, values="keys", output_groups=4, output_rank=64
        ),
        Attention(**heads, values="derived", borrows_cache=True, gate_dim=1),
        Recurrence(**heads, convolution=4, gate_dim=129, low_rank_gates=1, state_bits=32),
        FeedForward(count=16, width=512, experts=64, active_experts=4, expert_width=256, latent=512),
    )
    extras = {"residual_streams": 4, "layer_embedding": 64, "layer_vocabulary": 1000, "head_precision": "fp8"}
    model = replace(PRESETS["qwen3-30b-a3b"], layer_kinds=kinds, precision="nvfp4", **extras)
    result = estimate(model, gpu="b200", tp=16, batch=8, input_len=5000)
    assert_shows(open_page(result), result)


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
    assert page.inner_text("#model_in_full") == name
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
