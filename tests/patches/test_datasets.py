"""Building a checkout's dataset helpers, with a Makefile that names its output as theirs do."""

import sys

import pytest

from mindspeed_ext.errors import ConfigError
from mindspeed_ext.patches import release
from tests.ranks import run_ranks
from tests.training.conftest import corpus
from tests.training.launch import losses, needs_script, train

__all__ = ["corpus"]


def build(folder):
    from mindspeed_ext.patches.compatibility.datasets import build_once

    library = folder / release.dataset_helpers().name
    with pytest.raises(ConfigError, match=r"(?s)cannot build .* in .*empty.*no makefile found"):
        build_once(folder / "empty" / library.name)
    build_once(library)
    build_once(library)
    return library.read_text().splitlines()


def test_they_are_built_once_for_this_python_or_every_rank_says_why_not(tmp_path, monkeypatch):
    monkeypatch.setenv("LC_ALL", "C")
    (tmp_path / "empty").mkdir()
    (tmp_path / "Makefile").write_text(
        "LIBEXT = .of-another-python.so\n"
        "all:\n\tpython3 -c 'import sys; print(sys.prefix)' >> helpers_cpp$(LIBEXT)\n"
    )
    assert run_ranks(build, 2, tmp_path) == [[sys.prefix]] * 2


@needs_script
@pytest.mark.lane
@pytest.mark.parametrize("blend", ["{0}", "1 {0} 2 {0}"], ids=["one corpus", "a blend"])
def test_a_split_without_documents_is_harmless_if_nothing_reads_it(tmp_path, corpus, blend):
    flags = f"--split 19998,1,1 --eval-iters 0 --train-iters 1 --data-path {blend.format(corpus)}"
    assert len(losses(train(tmp_path, corpus, flags))) == 1
