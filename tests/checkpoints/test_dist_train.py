"""Sub-models' checkpoints are replaced together, and all go on from one place in the data."""

import shutil

import pytest

from mindspeed_ext.checkpoints import tracker
from mindspeed_ext.patches import release
from tests.dist_train.test_pretrain import logged, progress, train
from tests.ranks import RankError

pytestmark = pytest.mark.skipif(not release.has_training(), reason="needs megatron.training")


@pytest.mark.slow
@pytest.mark.long
def test_a_swap_that_was_cut_short_is_finished_and_resumes_under_another_placement(tmp_path):
    root = tmp_path / "saved"
    flags = f"--use-distributed-optimizer --save {root} --save-interval 2"
    train(tmp_path / "other", "vit:1 gpt:1", f"{flags} --seed 7 --lr 0.1 --train-iters 2")
    earlier = tracker.folder(root / "vit", 2).rename(tmp_path / "earlier")
    whole = train(tmp_path / "whole", "vit:1 gpt:1", flags)
    assert sorted(path.name for path in root.glob("*/*iter_0*2")) == ["iter_0000002"] * 2

    # The first sub-model is between its two renames; the second has not begun.
    for name in ("vit", "gpt"):
        tracker.folder(root / name, 2).rename(root / name / "mindspeed_ext.new.iter_0000002")
    earlier.rename(root / "vit" / "mindspeed_ext.old.iter_0000002")
    (tracker.folder(root / "gpt", 2) / "earlier").mkdir(parents=True)
    (root / tracker.NAME).write_text("2")
    rest = train(tmp_path / "rest", "vit:1 gpt:2,pp2", f"{flags} --load {root}")
    assert progress(rest) == pytest.approx(progress(whole, since=2), rel=1e-5)
    assert not list(root.glob("*/mindspeed_ext.*"))

    (root / tracker.NAME).unlink()
    with pytest.raises(RankError, match=f"iter_0000004 but no {tracker.NAME}"):
        train(tmp_path / "lost", "vit:1 gpt:1", f"{flags} --load {root}")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    train(folder, "vit:1 gpt:1", "--save saved --save-interval 2")
    return folder / "saved"


def with_converted_vit(run, root):
    shutil.copytree(tracker.folder(run / "vit", 4), root / "vit" / tracker.RELEASE)
    (root / "vit" / tracker.NAME).write_text(tracker.RELEASE)
    return root


@pytest.mark.slow
@pytest.mark.parametrize("words", ["vit:1 gpt:1", "vit:gpt gpt:1"])
def test_sub_models_from_different_runs_start_at_the_first_sample(run, tmp_path, words):
    mix = with_converted_vit(run, tmp_path / "mix")
    shutil.copytree(run / "gpt", mix / "gpt")
    mixed = train(tmp_path, words, f"--load {mix}")
    assert logged(mixed, "consumed samples") == [8, 16, 24, 32]
    assert progress(mixed) == progress(train(tmp_path, words, f"--load {run} --finetune"))


@pytest.mark.slow
def test_a_frozen_sub_model_keeps_its_weights_after_a_death_in_the_first_save(run, tmp_path):
    root, words = with_converted_vit(run, tmp_path / "saved"), "vit:1,frozen gpt:1"
    flags = f"--load {root} --save {root} --save-interval 4"
    first = train(tmp_path, words, flags)
    (root / tracker.NAME).rename(root / f"{tracker.NAME}.new")  # as just before the last rename
    assert progress(train(tmp_path, words, flags)) == progress(first)
    assert progress(train(tmp_path, words)) != progress(first)


@pytest.mark.slow
def test_sub_models_that_disagree_or_are_missing_stop_the_job(run, tmp_path):
    root = shutil.copytree(run, tmp_path / "saved")

    def refused(flags, message):
        with pytest.raises(RankError, match=f"ConfigError: .*{message}"):
            train(tmp_path, "vit:1 gpt:1", f"--save {root} --save-interval 1 {flags}")

    refused("--finetune --load typo", "--finetune needs a checkpoint")
    shutil.rmtree(tracker.folder(root / "vit", 4))
    tracker.folder(root / "vit", 2).rename(tracker.folder(root / "vit", 4))
    refused(f"--load {root}", "'vit' on rank 0 is at iteration 2 after 16 samples, and 'gpt'")
    shutil.rmtree(root / "vit")
    (root / tracker.NAME).unlink()
    refused(f"--load {root}", f"gpt/iter_0000004 but no {tracker.NAME}")
    assert len(list(root.glob("*/iter_*"))) == 2
