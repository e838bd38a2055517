import codecs
import re
import subprocess
import sys

import pytest

from mindspeed_ext.cli import main
from mindspeed_ext.demo import corpus

TEXT = "Une phrase déjà écrite, and an English one.\n" * 50


@pytest.mark.lane
def test_the_demo_shows_a_falling_loss_on_a_users_file(tmp_path):
    (path := tmp_path / "my [text].txt").write_bytes(corpus.read(None))
    command = [sys.executable, "-m", "mindspeed_ext", "demo", "--steps", "10", path.name]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    losses = [float(x) for x in re.findall(r"step +\d+/10  loss (\S+)", result.stdout)]
    assert len(losses) == 10
    assert losses[-1] < losses[0] - 1.5
    assert path.name in result.stdout
    assert list(tmp_path.iterdir()) == [path]


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    path = tmp_path / "text.txt"
    path.write_bytes(codecs.BOM_UTF8 + TEXT.replace("\n", "\r\n").encode())
    assert corpus.read(path) == TEXT.encode()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read"),
        (b"short", "has 5 bytes of text"),
        (TEXT.encode("utf-16"), "is not UTF-8"),
        (b"x" * 5001, "over the demo's limit"),
    ],
    ids=["missing", "short", "utf-16", "large"],
)
def test_a_bad_file_is_refused_by_name(content, message, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(corpus, "MAX_BYTES", 5000)
    path = tmp_path / "mine.txt"
    if content is not None:
        path.write_bytes(content)
    assert main(["demo", str(path)]) == 2
    error = capsys.readouterr().err
    assert message in error
    assert "mine.txt" in error
