"""Real ranks for tests, and the parity check built on them."""

import pickle

from mindspeed_ext.local_ranks import PRELOAD, RankError, run_ranks

__all__ = ["RankError", "parity_report", "run_ranks"]

PRELOAD += [
    "pytest",
    "hypothesis.strategies",
    "megatron.training.training",
    "megatron.core.tokenizers.text",
    "megatron.training.datasets.providers",
]
_oracles = {}


def _train(job):
    from mindspeed_ext.parity.trainer import train

    return train(job)


def parity_report(job, train=_train, train_oracle=_train):
    """Train `job` on its ranks, by `train`, and compare it with one process at level 0."""
    from mindspeed_ext.parity import compare

    oracle = job.oracle()
    key = repr(oracle), pickle.dumps(train_oracle)
    if key not in _oracles:
        _oracles[key] = run_ranks(train_oracle, 1, oracle)[0]
    return compare(_oracles[key], run_ranks(train, job.world_size, job))
