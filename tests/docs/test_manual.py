"""The README and the docs: their links lead somewhere, and their commands work as printed."""

import re
import shlex
from pathlib import Path

import pytest

from mindspeed_ext.cli import main
from tests.training.conftest import corpus  # noqa: F401
from tests.training.launch import LLAMA, losses, needs_script, train

ROOT = Path(__file__).parents[2]
PAGES = {path: path.read_text() for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
#: A block of commands, and the block of output that may follow it.
BLOCK = re.compile(r"```(?:ba)?sh\n(.*?)```\n(?:\n```\n(.*?)```)?", re.DOTALL)
COMMANDS = [
    (path.stem, words, output)
    for path, text in PAGES.items()
    for block, output in BLOCK.findall(text)
    for line in block.replace("\\\n", "").splitlines()
    if (words := shlex.split(line, comments=True))
]


def anchors(path):
    titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_links_lead_to_files_and_headings():
    broken = []
    for page, text in PAGES.items():
        for name, anchor in re.findall(r"\]\(([^):#]*)(?:#([^)]*))?\)", text):
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {name}#{anchor}")
    assert not broken


def test_the_readme_lists_every_page():
    readme = PAGES[ROOT / "README.md"]
    assert [p.name for p in ROOT.glob("docs/*.md") if f"(docs/{p.name})" not in readme] == []


def test_the_written_pages_stay_short():
    """Words and numbers count; tables' rules and bars do not."""
    generated = {"flags.md", "patches.md", "compatibility.md"}
    written = " ".join(text for path, text in PAGES.items() if path.name not in generated)
    words = [word for word in written.replace("|", " ").split() if re.search(r"[^\W_]", word)]
    assert len(words) <= 16_000


def test_commands_name_files_and_targets_that_exist():
    makefile = (ROOT / "Makefile").read_text()
    for page, words, _ in COMMANDS:
        for path in re.findall(r"(?:benchmarks|configs|examples)/\S+", " ".join(words)):
            assert (ROOT / path).is_file(), page
        assert words[0] != "make" or f"\n{words[1]}:" in makefile, page


def without_rounding(text):
    """Its words, less the errors that `verify` measures and the tensors where they are largest."""
    return re.sub(r"\d\.\de[-+]\d+.*", "", text).split()


@pytest.mark.parametrize(
    ("words", "shown"),
    [
        pytest.param(words, shown, id=page, marks=[pytest.mark.slow] * (words[1] == "verify"))
        for page, words, shown in COMMANDS
        if words[:2] in (["mindspeed-ext", "plan"], ["mindspeed-ext", "verify"])
        and "ARGS" not in words
    ],
)
def test_a_command_prints_what_its_page_shows(words, shown, tmp_path, monkeypatch, capsys):
    (tmp_path / "configs").symlink_to(ROOT / "configs")
    monkeypatch.chdir(tmp_path)
    assert main(words[1:]) == 0
    expected = without_rounding(shown.removesuffix("...\n"))
    assert without_rounding(capsys.readouterr().out)[: len(expected)] == expected


@pytest.mark.slow
@needs_script
@pytest.mark.parametrize(
    "page", ["checkpoints", "context-parallel", "high-availability", "tensor-parallel-2d"]
)
def test_the_launch_lines_of_a_page_train_one_after_another(page, corpus, tmp_path):  # noqa: F811
    lines = [words for name, words, _ in COMMANDS if name == page and words[0] == "torchrun"]
    assert lines
    for steps, words in enumerate(lines, 1):
        flags = " ".join(words[words.index("pretrain_gpt.py") + 2 :])  # after ARGS
        flags += f" {LLAMA} --micro-batch-size 1 --train-iters {steps} --lr-decay-iters 9"
        flags += " --override-opt_param-scheduler"
        log = train(tmp_path, corpus, flags, int(words[words.index("--nproc-per-node") + 1]))
        assert len(losses(log)) == 1  # a second line resumes where the first one stopped
