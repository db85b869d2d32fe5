"""The report files, on a model whose every name is hostile. The pages are opened in a real browser."""

import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import onnx
import pytest
from markdown_it import MarkdownIt

from onnxopt.report.text import plain
from tests.examples import AFFINE, cli, parse

HOSTILE = "</td><script>alert(1)</script><img src=x>\"'&amp;]]>\x1b[2J\x01\u202e\n\n# [a](b) `c` | [red]@d"
FILE = "a&amp; `b` [c](d) _e_"
PROBE = """<!doctype html><iframe src="page.html" width="{width}" height="900"></iframe><pre id="out"></pre><script>
onload = () => {{
  const page = frames[0].document, all = (selector) => [...page.querySelectorAll(selector)];
  document.getElementById("out").textContent = JSON.stringify({{
    headings: all("h3").map((heading) => heading.textContent),
    text: page.body.textContent,
    foreign: all("script, img, iframe, [src], a:not([href^='#'])").length,
    requests: frames[0].performance.getEntriesByType("resource").length,
    drawn: all("svg rect").filter((bar) => bar.getBoundingClientRect().width > 0).length,
    styled: getComputedStyle(all(".card")[0]).borderRadius,
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
  }});
}};
</script>"""


def save_hostile(path, text=AFFINE):
    model = parse(text.replace("y = Add (t, w)", "u = Identity (t) y = Add (u, w)"))
    model.graph.node[-1].name = model.graph.node[-1].output[0] = model.graph.output[0].name = HOSTILE
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = HOSTILE
    onnx.save(model, path)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Every command's terminal output and report files, with a check that fails."""
    folder, model = tmp_path_factory.mktemp("reports"), f"{FILE}.onnx"
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("ONNXOPT_CACHE_DIR", str(folder / "cache"))
        patch.delenv("GITHUB_STEP_SUMMARY", raising=False)
        Path("onnxopt.toml").write_text("[defaults]\ntensorrt = false")
        save_hostile(model)
        save_hostile("other.onnx", AFFINE.replace("{1, 2, 3}", "{1, 2, 4}"))
        runs = [
            cli("optimize", model, "--report", "optimize.html"),
            cli("bench", model, "--backend", "ort-cpu", "--seconds", 0.1, "--profile", "--report", "bench.html"),
            cli("inspect", model, "--all"),
            cli("check", "--update", model),
            cli("compare", model, "other.onnx"),
        ]
        shutil.copy("other.onnx", model)
        runs.append(cli("check", "--report", "check.html", "--junit", "check.xml", "--markdown", "check.md"))
    assert [run.exit_code for run in runs] == [0, 0, 0, 0, 1, 1]
    (folder / "terminal.txt").write_text("".join(run.output for run in runs), "utf-8")
    return folder


def test_the_terminal_gets_no_control_character(folder):
    shown = (folder / "terminal.txt").read_text("utf-8")
    assert plain(HOSTILE) in shown and all(line.isprintable() for line in shown.split("\n"))


def test_junit_is_well_formed(folder):
    case = ElementTree.parse(folder / "check.xml").find("testsuite/testcase")
    assert case.get("name") == FILE and repr(HOSTILE) in case.find("failure").get("message")


def test_markdown_renders_names_as_they_are(folder):
    rendered = MarkdownIt("commonmark").enable("table").render((folder / "check.md").read_text("utf-8"))
    tags = set(re.findall(r"<(\w+)", rendered))
    assert tags == {"h2", "h3", "table", "thead", "tbody", "tr", "th", "td", "code", "pre", "p"}
    assert FILE in html.unescape(rendered) and repr(HOSTILE) in html.unescape(rendered)


@pytest.mark.parametrize(
    ("command", "width", "headings"),
    [
        ("optimize", 1200, ["Latency on ort-cpu", "Operators", "Passes", "Errors per output", "Environment"]),
        ("bench", 360, ["Latency on ort-cpu", "Costliest layers", "Operators", "Passes", "Errors per output"]),
        ("check", 360, ["Models", "Errors per output", "Operators", "Passes"]),
    ],
)
def test_the_page_in_a_browser(folder, tmp_path, command, width, headings):
    browser = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not browser:
        pytest.skip("needs chromium on PATH")
    shutil.copy(folder / f"{command}.html", tmp_path / "page.html")
    (tmp_path / "probe.html").write_text(PROBE.format(width=width))
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    flags += " --disable-component-update --allow-file-access-from-files --dump-dom"
    flags += " --no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    arguments = [browser, *flags.split(), f"--user-data-dir={tmp_path / 'profile'}", (tmp_path / "probe.html").as_uri()]
    dom = subprocess.run(arguments, capture_output=True, encoding="utf-8", check=True, timeout=300).stdout
    seen = json.loads(html.unescape(re.search(r'<pre id="out">(.*?)</pre>', dom, re.DOTALL)[1]))
    assert all(any(shown.startswith(heading) for shown in seen["headings"]) for heading in headings)
    assert plain(HOSTILE) in seen["text"] and seen["drawn"] >= 5
    assert (seen["foreign"], seen["requests"], seen["overflow"], seen["styled"]) == (0, 0, 0, "10px")
