"""HTML pages rendered in headless Chromium. The tests are skipped if it is not on the PATH."""

import re
import shutil
import sysconfig
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from playwright.sync_api import expect, sync_playwright

import hookpatch as hp
from hookpatch.utils.text import escape_text

from support.results import CLEAN, CORRUPTED, METRIC, RESULT_BUILDERS, get_result

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")]


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def opened(browser, tmp_path):
    """Yield a function that opens a result or HTML. Page errors and other requests fail a test."""
    page, path, errors = browser.new_page(offline=True), tmp_path / "page.html", []
    page.on("request", lambda r: r.url.startswith(("data:", path.as_uri())) or errors.append(r.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: errors.append(message.text))

    def open_page(shown):
        path.write_text(shown, encoding="utf-8") if isinstance(shown, str) else shown.to_html(path)
        page.goto(path.as_uri())
        return page

    yield open_page
    assert not errors and page.evaluate("window.ran") is None
    page.close()


def read_table_column(table, number):
    return [float(text) for text in table.locator(f"td:nth-child({number})").all_inner_texts()]


@pytest.mark.parametrize("name", RESULT_BUILDERS)
def test_every_result_renders_page_with_escaped_text(text_model, opened, name):
    page = opened(get_result(text_model, name))
    assert page.locator(".hp-finding").inner_text().endswith(".")
    for part in page.locator("[data-name]").all()[:3]:
        part.dispatch_event("click")
        assert page.locator("aside h2").text_content() == part.get_attribute("data-name")
    assert page.locator("img:not([src^='data:'])").count() == 0


@pytest.mark.parametrize("picture", [".hp-heatmap", ".hp-graph"])
def test_clicking_head_shows_its_effects_edges_and_attention(text_model, opened, tmp_path, picture):
    get_result(text_model, "circuit").save(tmp_path)
    circuit = hp.load(tmp_path)
    name = [name for name in circuit.nodes if name.startswith("attn")][-1]
    page = opened(circuit)
    page.locator(f"{picture} [data-name={name}]").click()
    assert page.locator(".hp-chosen[data-name]").count() == 2
    examples, edges = page.locator("aside table").all()
    assert "2: ...; Tom went" in examples.inner_text()
    direct = hp.logit_attribution(text_model, CLEAN, METRIC, site=name, by=()).effect
    assert read_table_column(examples, 2) == pytest.approx(
        circuit.scores.effect.sel(site=name), rel=6e-3
    )
    assert read_table_column(examples, 3) == pytest.approx(direct, rel=6e-3)
    head_edges = circuit.edges.query("source == @name or target == @name")["effect"]
    assert read_table_column(edges, 2) == pytest.approx(head_edges.tolist(), rel=6e-3)

    page.get_by_label("Example").select_option(index=2)
    expect(page.locator(".hp-tokens")).to_contain_text("Tom")
    assert '</script><img src=x onerror="window.ran=1">' in page.locator(".hp-tokens").inner_text()
    page.locator(".hp-tokens span").nth(5).click()
    site = hp.Site("pattern", *map(int, re.findall(r"L(\d+)", name)), head=int(name[-1]), pos=5)
    shown = page.locator(".hp-tokens span").evaluate_all("all => all.map(span => +span.title)")
    assert shown == pytest.approx(hp.capture(text_model, CLEAN[2], site)[site][0], abs=0.01)


def test_page_supports_keyboard_navigation(text_model, opened):
    page = opened(get_result(text_model, "circuit"))
    keys, chosen = page.keyboard, page.locator("aside h2")
    for key in ("Tab", *["ArrowUp", "ArrowLeft"] * 5, "ArrowDown", "ArrowRight", "ArrowRight"):
        keys.press(key)
    assert chosen.inner_text() == "attn_L1_H2"
    edges = page.locator(".hp-graph path:not([display=none])")
    assert edges.count() == 30
    for key in ("Tab", "Home", "ArrowRight", "ArrowRight"):
        keys.press(key)
    assert edges.count() == 2 and page.locator("output").inner_text() == "2"
    for key in ("Tab", *["ArrowUp"] * 13):
        keys.press(key)
    assert chosen.inner_text() == "logits"


def test_multiple_pages_in_one_notebook_are_isolated(text_model, opened):
    views = [get_result(text_model, name)._repr_html_() for name in ("heads", "circuit", "heads")]
    page = opened(f"<meta charset=utf-8><h1>Mine</h1>{''.join(views)}")
    before = page.locator("aside h2").all_inner_texts()
    page.locator(".hookpatch").nth(2).locator("[data-name=attn_L3_H3]").click()
    assert page.locator("aside h2").all_inner_texts() == [*before[:2], "attn_L3_H3"]
    assert page.evaluate("getComputedStyle(document.querySelector('h1')).fontSize") == "32px"


def test_gpt2_attention_page_at_128_tokens_is_under_3_megabytes(gpt2, opened, tmp_path):
    ids = torch.randint(1000, 20000, (2, 128), generator=torch.Generator().manual_seed(0))
    attention = hp.attention(gpt2, ids)
    page = opened(attention)
    page.locator("[data-name=attn_L11_H11]").click()
    expect(page.locator(".hp-tokens span")).to_have_count(128)
    shown = page.locator(".hp-tokens span").evaluate_all("all => all.map(span => +span.title)")
    np.testing.assert_allclose(shown, attention.pattern[0, 11, 11, -1], atol=0.01)
    assert (tmp_path / "page.html").stat().st_size < 3e6
    assert len(page.locator("script:not([type])").inner_html()) < 200e3


MIN_CONTRAST_SCRIPT = """() => {
  const parse = (colour) => colour.match(/[\\d.]+/g).map(Number);
  const getBackground = (element) => {
    const [r, g, b, alpha = 1] = parse(getComputedStyle(element).backgroundColor);
    const behind = alpha < 1 ? getBackground(element.parentElement) : [0, 0, 0];
    return [r, g, b].map((channel, i) => alpha * channel + (1 - alpha) * behind[i]);
  };
  const getLuminance = ([r, g, b]) =>
    0.05 + 0.2126 * (r / 255) ** 2.2 + 0.7152 * (g / 255) ** 2.2 + 0.0722 * (b / 255) ** 2.2;
  const hasText = (element) => [...element.childNodes].some((node) => node.data?.trim());
  const elements = [...document.querySelectorAll(".hookpatch :not(style, script, option, svg *)")];
  return Math.min(...elements.filter(hasText).map((element) => {
    const colours = [parse(getComputedStyle(element).color), getBackground(element)];
    const [first, second] = colours.map(getLuminance);
    return Math.max(first / second, second / first);
  }));
}"""


def embed_in_dark_jupyterlab(html):
    directory = Path(sysconfig.get_path("data"), "share/jupyter/nbconvert/templates/lab/static")
    styles = [(directory / name).read_text("utf-8") for name in ("index.css", "theme-dark.css")]
    return (
        f"<meta charset=utf-8><style>{''.join(styles)}</style><body class=jp-Notebook>"
        "<div class=jp-OutputArea-child>"
        f"<div class='jp-RenderedHTMLCommon jp-RenderedHTML jp-OutputArea-output'>{html}</div>"
    )


@pytest.mark.parametrize("name", ["circuit", "lens", "top examples"])
def test_text_has_sufficient_contrast_in_jupyterlab_dark_theme(text_model, opened, name):
    page = opened(embed_in_dark_jupyterlab(get_result(text_model, name)._repr_html_()))
    page.locator("tbody tr").first.hover()
    assert page.evaluate(MIN_CONTRAST_SCRIPT) >= 4.5


def test_selecting_neuron_shows_its_top_tokens(text_model, opened):
    top = get_result(text_model, "top examples")
    page = opened(top)
    page.get_by_label("neuron").fill("37")
    expected = top.to_frame(layer=0, neuron=37)
    expect(page.locator(".hp-units mark")).to_have_text(list(map(escape_text, expected["token"])))
    assert read_table_column(page.locator(".hp-units"), 2) == pytest.approx(
        expected["value"], rel=1e-3
    )
    assert "[[" not in page.locator("body").inner_text()


def test_details_panel_scrolls_into_view_in_narrow_window(text_model, opened):
    page = opened(get_result(text_model, "circuit"))
    page.set_viewport_size({"width": 700, "height": 800})
    cell = page.locator(".hp-heatmap [data-name=attn_L0_H1]")
    cell.click()
    expect(page.locator("aside h2")).to_be_in_viewport()
    expect(cell).to_be_in_viewport()


def test_view_state_is_restored_after_back_navigation(text_model, opened):
    page = opened(get_result(text_model, "circuit"))
    page.locator(".hp-heatmap [data-name=attn_L2_H1]").click()
    page.get_by_label("Example").select_option(index=2)
    expect(page.locator(".hp-tokens")).to_contain_text("Tom")
    page.get_by_label("From token").fill("4")
    page.locator(".hp-thinning input").fill("3")
    expected = page.locator(".hp-explorer").inner_text()
    page.goto("about:blank")
    page.go_back()
    expect(page.locator(".hp-explorer")).to_have_text(expected, use_inner_text=True)
    assert page.locator(".hp-graph path:not([display=none])").count() == 3


def test_heatmap_colors_invert_for_lower_is_better_metric(text_model, opened):
    task = text_model, CLEAN, CORRUPTED, hp.kl_divergence()
    with warnings.catch_warnings(action="ignore"):
        circuit = hp.find_circuit(*task, top_k=2, random_sets=1)
    page, helpful = opened(circuit), circuit.stability["mean"].idxmin()
    style = page.locator(f".hp-heatmap [data-name={helpful}]").get_attribute("style")
    red, _, blue = bytes.fromhex(re.search(r"#(\w{6})", style)[1])
    assert blue > red and "Dashed edges work against" in page.locator("body").inner_text()


def test_wide_lens_shows_every_prompt_and_scrolls_to_last_column(text_model, opened):
    page = opened(hp.logit_lens(text_model, ["word " * 45 + "北  end", "Hi"], tokens=" China"))
    first, second = page.locator(".hp-heatmap").all()
    assert [table.locator("[scope=col]").count() for table in (first, second)] == [51, 2]
    expect(first.locator("[scope=col]").last).to_be_in_viewport()
    expect(first.locator("[scope=row]").first).to_be_in_viewport()
    assert {" <0xE5> 46", "\u2423 49"} <= set(first.locator("[scope=col]").all_text_contents())
    assert "' China' first has its best rank" in page.locator(".hp-finding").inner_text()


def test_attention_page_labels_examples_distinctly_and_reports_omitted_ones(text_model, opened):
    texts = [f"{'Read this and answer. ' * 6}{index} 北京" for index in range(12)]
    page = opened(hp.attention(text_model, texts, layers=0))
    assert page.locator("option").all_inner_texts()[3] == "3: .... 3 北京"
    assert "8 of 12 examples" in page.locator(".hp-note").inner_text()


def test_right_to_left_tokens_keep_their_order(text_model, opened):
    page = opened(hp.attention(text_model, "אבל הוא", layers=0))
    sentence = page.locator(".hp-strongest")
    expect(sentence).to_contain_text("attends to")
    lefts = sentence.evaluate(
        """(element) => [...element.textContent.matchAll(/["()]/g)].map(({ index }) => {
          const range = new Range();
          range.setStart(element.firstChild, index);
          range.setEnd(element.firstChild, index + 1);
          return range.getBoundingClientRect();
        }).map(({ top, left }) => 1e4 * Math.round(top / 10) + left)"""
    )
    assert lefts == sorted(lefts)


def test_patchscope_page_shows_prompts_and_search_term(text_model, tmp_path):
    scope = hp.patchscope(text_model, "Beijing", "cat: x", source_layer=[0, 1], max_new_tokens=2)
    scope.to_html(tmp_path / "scope.html", contains="China")
    html = (tmp_path / "scope.html").read_text("utf-8")
    assert "Beijing" in html and "cat: x" in html and "0 of 2 continuations contain" in html


def test_estimated_edge_scores_are_labelled_beside_exact_scores(text_model, opened):
    scores = hp.score_edges(text_model, CLEAN, CORRUPTED, METRIC, method="eap", verify=1)
    edges = opened(scores).locator("aside table")
    assert edges.locator("th").all_inner_texts() == ["edge", "estimated score", "exact score"]
    exact = float(edges.locator("td:nth-child(3)").first.inner_text())
    assert exact == pytest.approx(scores.to_frame()["exact"][0], rel=6e-3)


def test_page_explains_named_positions_and_changed_token_marker(text_model):
    with warnings.catch_warnings(action="ignore"):
        html = hp.patch_sweep(text_model, hp.read_pairs()[:2], layers=0)._repr_html_()
    assert "IO is the indirect object, &#39; Mary*&#39;" in html and "* marks a token" in html
