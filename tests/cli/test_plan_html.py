"""The page, in a real headless Chromium."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

from mindspeed_ext.cli import main
from mindspeed_ext.process_groups.layout import Layout

LABEL = "</script><b id=injected>"
QUIET = """
    --headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
    --disable-component-update --disable-sync
"""
# Runs after the page's own script, and leaves what `steps` returns in the document.
PROBE = """<script>
const all = selector => [...document.querySelectorAll(selector)];
const text = selector => document.querySelector(selector).textContent;
const style = name => all(".rank").map(cell => getComputedStyle(cell)[name]);
const click = selector => document.querySelector(selector).click();
const found = (() => { %s })();
document.body.append(Object.assign(document.createElement("output"), {innerText: JSON.stringify(found)}));
</script>"""  # noqa: E501


def page(folder, *flags):
    path = folder / "plan.html"
    assert main(["plan", "--html", str(path), *map(str, flags)]) == 0
    return path


def in_browser(path, steps):
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    if browser is None:
        pytest.skip("chromium is not on PATH")
    path.write_text(path.read_text(encoding="utf-8") + PROBE % steps, encoding="utf-8")
    flags = [*QUIET.split(), f"--user-data-dir={path.parent / 'profile'}", "--dump-dom"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("--no-sandbox")  # Chromium does not start as root otherwise
    done = subprocess.run([browser, *flags, path.as_uri()], capture_output=True, timeout=120)
    output = re.search("<output>(.*)</output>", done.stdout.decode())
    assert output, done.stderr.decode()
    return json.loads(html.unescape(output[1]))


def by_colour(colours):
    return [[r for r, c in enumerate(colours) if c == one] for one in dict.fromkeys(colours)]


def test_ranks_are_coloured_by_the_chosen_group(tmp_path):
    (tmp_path / "hccl.yaml").write_text(f"ep: {{group_name: '{LABEL}'}}")
    flags = "--world-size 32 --tensor-model-parallel-size 2 --pipeline-model-parallel-size 2"
    flags += f" --expert-model-parallel-size 4 --hccl-config {tmp_path / 'hccl.yaml'} --hccl<i>"
    found = in_browser(
        page(tmp_path, *flags.split()),
        """
        const nodes = all(".node").map(node => node.querySelectorAll(".rank").length);
        const colours = {};
        for (const name of ["pp", "ep_dp", "dp_cp", "ep"]) {
          click(`tr[data-name=${name}] input`);
          colours[name] = style("backgroundColor");
        }
        click(".rank[value='3']");
        return {nodes, colours, opacity: style("opacity"), picked: text("#picked"),
                options: text("#options"), injected: all("#injected, i").length,
                fetched: performance.getEntriesByType("resource").length};
        """,
    )
    layout = Layout(32, tp=2, pp=2, ep=4)
    assert found["nodes"] == [8] * 4
    for name, colours in found["colours"].items():
        assert by_colour(colours) == layout.groups(name)
    assert found["picked"] == "Group 1, on 1 node: 1, 3, 5, 7"
    assert [rank for rank, opacity in enumerate(found["opacity"]) if opacity == "1"] == [1, 3, 5, 7]
    assert found["options"] == f"group_name: {LABEL}"
    assert found["injected"] == found["fetched"] == 0


def test_a_large_world_is_shown_a_page_of_nodes_at_a_time(tmp_path):
    found = in_browser(
        page(tmp_path, "--world-size", 16384, "--tensor-model-parallel-size", 8),
        """
        const shown = all(".rank").length, first = document.querySelector("#pager input");
        first.value = 2047;
        first.dispatchEvent(new Event("input"));
        return [shown, text("#chosen"), all(".rank").map(cell => cell.textContent)];
        """,
    )
    assert found == [1024, "tp", list(map(str, range(16376, 16384)))]


def test_the_page_refers_to_nothing_outside_itself(tmp_path):
    source = page(tmp_path, "--world-size", 8).read_text(encoding="utf-8")
    assert re.findall(r"(?:src|href)=\"[^\"]*|url\(|@import|https?:", source) == ['href="data:,']
