"""Balance under `pretrain`, through the loader of `mindspeed_ext.data`."""

import runpy
from unittest import mock

import pytest

from tests.dist_train import configs
from tests.dist_train.test_pretrain import BASE, _run, progress, pytestmark  # noqa: F401
from tests.ranks import run_ranks


def _run_with_our_loader(folder, argv):
    """Returns the training samples that this rank read, in order."""
    from megatron.training import get_args

    from mindspeed_ext.data import prepare_dataloader

    run_path, read = runpy.run_path, []

    def edited(path):
        script = run_path(path)["main"].__globals__
        stock = script["datasets"]

        class Noted(script["Digits"]):
            def __getitem__(self, index):
                read.append(index)
                return super().__getitem__(index)

        def datasets(counts, vp_stage=None):
            train, valid, _ = stock(counts)
            train.__class__, train.length = Noted, 13  # steps straddle epochs
            return prepare_dataloader(train, get_args().micro_batch_size, True), valid, None

        script["datasets"] = datasets
        return script

    with mock.patch("runpy.run_path", edited):
        _run(folder, argv)
    return read


@pytest.mark.slow
@pytest.mark.long
def test_a_balanced_run_resumes_an_unbalanced_one(tmp_path):
    def train(words, flags):
        argv = f"{BASE} --micro-batch-size 1 --save saved --load saved --save-interval 2 {flags}"
        argv += f" --dist-train --dist-train-config {configs.write(tmp_path, words)}"
        read = run_ranks(_run_with_our_loader, 2, tmp_path, argv.split(), timeout=100)
        return read, (tmp_path / "rank1.log").read_text()

    plain, whole = train("vit:gpt gpt:2", "")
    (tmp_path / "saved" / "latest_checkpointed_iteration.txt").write_text("2")
    balanced, rest = train("vit:gpt gpt:2", "--balanced")
    assert progress(rest) == pytest.approx(progress(whole, since=2), rel=1e-4)
    plain = [own[len(own) // 2 :] for own in plain]
    assert balanced != plain
    assert sorted(balanced[0] + balanced[1]) == sorted(plain[0] + plain[1])
