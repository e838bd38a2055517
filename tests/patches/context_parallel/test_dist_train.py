"""Sub-models with context parallelism of their own, against all of them in one process."""

import pytest

from tests.dist_train.test_parity import PER_TOKEN, SP, failures
from tests.patches.context_parallel.test_parity import HYBRID, OVERLAP, ULYSSES


@pytest.mark.parametrize(
    ("words", "fields"),
    [
        pytest.param("vit:2,cp2 gpt:2,cp2", {"flags": OVERLAP}, marks=pytest.mark.lane),
        pytest.param("vit:1 gpt:4,cp4", PER_TOKEN | {"flags": HYBRID}, marks=pytest.mark.slow),
        pytest.param("vit:4,cp2,tp2 gpt:2,cp2", SP | {"flags": ULYSSES}, marks=pytest.mark.slow),
    ],
)
def test_matches_one_process(tmp_path, words, fields):
    assert failures(tmp_path, words, steps=2, microbatches=2, **fields) == []
