import pytest

from mindspeed_ext.demo import corpus as demo_corpus
from tests.ranks import run_ranks


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """The prefix of a `--data-path` corpus of real English."""
    prefix = tmp_path_factory.mktemp("corpus") / "text"
    run_ranks(demo_corpus.write_indexed, 1, demo_corpus.read(None)[:100_000], prefix)
    return prefix
