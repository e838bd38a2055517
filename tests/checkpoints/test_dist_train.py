"""Sub-models' checkpoints are replaced together, and resume under another placement."""

import pytest

from mindspeed_ext.checkpoints import tracker
from mindspeed_ext.patches import release
from tests.dist_train.test_pretrain import progress, train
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
