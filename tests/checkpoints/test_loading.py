"""Each weight is loaded, each saved weight is used, all ranks agree, and the flags count."""

import functools
import os
import re

import pytest
import torch

from mindspeed_ext.checkpoints import tracker
from mindspeed_ext.patches import release
from mindspeed_ext.patches.megatron_fixes import residuals
from tests.checkpoints.loop import NO_DROPOUT, assert_close, assert_identical, pretrain, wrap
from tests.ranks import RankError, run_ranks
from tests.training.launch import LLAMA, arguments, losses, needs_script, run_script, train

pytestmark = needs_script
slow = pytest.mark.slow

JOB = "--num-layers 1 --train-iters 3 --save-interval 1 --lr-decay-style constant"
STAGE_2 = pytest.param(
    "--zero-stage 2",
    marks=[slow, pytest.mark.skipif(not release.at_least("0.19"), reason="needs it on one rank")],
)
TORCH = pytest.param("--ckpt-format torch", marks=slow)
SHARDED = pytest.param("--use-distributed-optimizer", marks=slow)


@pytest.fixture(scope="module")
def saved(tmp_path_factory, corpus):
    """Gives the folder that a job with these flags saved, and that job's outcome."""

    @functools.cache
    def run(flags=""):
        folder = tmp_path_factory.mktemp("job")
        return folder / "saved", pretrain(folder, corpus, f"{JOB} {flags} --save saved")

    return run


@pytest.fixture
def refused(tmp_path, corpus):
    def check(flags, message, world_size=1, setup=None):
        with pytest.raises(RankError, match=f"ConfigError: .*{message}"):
            pretrain(tmp_path, corpus, f"{JOB} --save out {flags}", world_size, setup)
        assert not list(tmp_path.glob("out/*"))

    return check


def rates(outcome):
    return [float(x) for x in re.findall(r"iteration +\d+/.* learning rate: (\S+)", outcome.log)]


@pytest.mark.parametrize("form", ["", TORCH, STAGE_2])
@pytest.mark.lane
def test_no_way_of_loading_drops_a_weight(saved, refused, form):
    root, _ = saved(form)
    ways = [f"--load {root} {way}" for way in ("", "--finetune", "--no-load-optim", "--skip-train")]
    for way in (*ways, f"--pretrained-checkpoint {root}"):
        refused(f"{form} {way} --disable-bias-linear", "the model lacks 4 of .*bias. To drop")


@slow
@pytest.mark.parametrize("form", ["", TORCH, STAGE_2])
@pytest.mark.lane
def test_no_weight_stays_random_unless_that_is_asked_for(saved, refused, tmp_path, corpus, form):
    root, (whole,) = saved(form)
    job = f"{form} --load {root} --finetune"
    refused(f"{job} --qk-layernorm", "it lacks 4 of .*random initial values")
    refused(f"{job} --num-layers 2", "cannot load .*layers")
    refused(f"{job} --num-attention-heads 2 --dist-ckpt-strictness log_all", "was 4 and is 2")
    refused(f"{job} --apply-layernorm-1p", "layernorm-1p was False and is True")
    refused(f"{job} --ffn-hidden-size 32", "has the shape")
    refused(f"{job} --vocab-size 900", "word_embeddings")
    refused(f"{job} --vocab-size 300", "word_embeddings")
    job += " --qk-layernorm --dist-ckpt-strictness log_all --lr 0"
    (part,) = pretrain(tmp_path, corpus, f"{JOB} {job}")
    assert "Weights that it lacks stay untrained" in part.log
    assert part.losses[1] < whole.losses[1]
    loaded = {piece.key: piece.data for piece in part.weights}
    assert all(torch.equal(piece.data, loaded[piece.key]) for piece in whole.weights)


@pytest.mark.parametrize("form", [TORCH, STAGE_2])
def test_evaluation_alone_finds_the_loss_that_training_ended_with(saved, tmp_path, corpus, form):
    form += f" {LLAMA} --eval-iters 1"
    root, (whole,) = saved(form)
    (alone,) = pretrain(tmp_path, corpus, f"{JOB} {form} --load {root} --skip-train")
    losses = [re.findall(r"lm loss value: (\S+)", run.log) for run in (whole, alone)]
    assert losses[0] == losses[1] != []


@slow
@pytest.mark.lane
def test_a_model_with_fewer_layers_is_refused(saved, refused):
    refused(f"--load {saved('--num-layers 2')[0]} --finetune", r"has the shape \[2, ")


def test_a_folder_without_a_checkpoint_or_that_cannot_be_written_stops_the_job(refused, tmp_path):
    (tmp_path / "hub").mkdir()
    (tmp_path / "hub" / "config.json").write_text("{}")
    refused("--load hub", "is a Hugging Face model")
    refused("--finetune", "--finetune needs --load")
    refused("--save hub/config.json/run", "--save: cannot write to hub/config.json/run", 2)


@slow
@pytest.mark.skipif(not release.at_least("0.16"), reason="this release raises at once")
def test_a_nan_without_a_folder_to_save_to_is_named(tmp_path, corpus):
    with pytest.raises(RankError, match="NaN or Inf result"):
        train(tmp_path, corpus, "--num-layers 1 --lr 1e30 --clip-grad 0")


def _hide_from_rank_1(target):
    def elsewhere(original, *args, **kwargs):
        if os.environ["RANK"] == "1":
            os.chdir("/proc")
        return original(*args, **kwargs)

    wrap(f"megatron.training.{target}", elsewhere)


@slow
def test_every_rank_must_see_the_folders(saved, refused, tmp_path):
    (tmp_path / "near").symlink_to(saved()[0])
    hide = functools.partial(_hide_from_rank_1, "checkpointing.load_checkpoint")
    refused("--load near", "rank 0 finds iteration 3, and rank 1 finds no checkpoint", 2, hide)
    hide = functools.partial(_hide_from_rank_1, "training.setup_model_and_optimizer")
    refused("", r"cannot write to out.*on rank 1", 2, hide)


@pytest.mark.parametrize(
    "form", ["", pytest.param("--ckpt-format torch --use-distributed-optimizer", marks=slow)]
)
@pytest.mark.lane
def test_editing_the_tracker_chooses_the_iteration(saved, tmp_path, corpus, form):
    root, whole = saved(form)
    (root / tracker.NAME).write_text("1\n")
    try:
        rest = pretrain(tmp_path, corpus, f"{JOB} {form} --load {root}")
    finally:
        (root / tracker.NAME).write_text("3")
    assert list(rest[0].losses) == [2, 3]
    assert_identical(rest, whole)


@pytest.mark.parametrize("form", ["", SHARDED, TORCH, STAGE_2])
@pytest.mark.lane
def test_a_resume_takes_the_new_rate(saved, tmp_path, corpus, form):
    flags = f"{JOB} {form} --load {saved(form)[0]} --ckpt-step 1 --lr 1e-4"
    (rest,) = pretrain(tmp_path, corpus, f"{flags} --override-opt_param-scheduler")
    assert rates(rest) == [1e-4, 1e-4]


@slow
@pytest.mark.parametrize("form", ["", SHARDED])
def test_a_resume_takes_the_new_betas_or_if_asked_the_old_schedule(saved, tmp_path, corpus, form):
    root, whole = saved(form)
    flags = f"{JOB} {form} --load {root} --ckpt-step 2"
    old = pretrain(tmp_path, corpus, f"{flags} --lr 1e-4 --use-checkpoint-opt_param-scheduler")
    assert_identical(old, whole)
    (new,) = pretrain(tmp_path, corpus, f"{flags} --adam-beta1 0 --adam-beta2 0")
    for state in new.optimizer:  # with no memory, the moments are a gradient and its square
        torch.testing.assert_close(
            state["exp_avg"] ** 2, state["exp_avg_sq"], atol=1e-20, rtol=1e-5
        )


@pytest.mark.parametrize("form", ["", SHARDED, TORCH, STAGE_2])
def test_not_saving_the_optimizer_does_not_keep_it_from_loading(saved, tmp_path, corpus, form):
    root, whole = saved(form)
    flags = f"{JOB} {form} --load {root} --ckpt-step 1 --no-save-optim --no-save-rng"
    assert_identical(pretrain(tmp_path, corpus, flags), whole)


@slow
@pytest.mark.parametrize("form", ["", SHARDED, TORCH, STAGE_2])
@pytest.mark.lane
def test_a_job_that_saves_no_optimizer_resumes(saved, refused, tmp_path, corpus, form):
    form += " --lr-decay-style linear"
    root, (whole,) = saved(f"{form} --no-save-optim")
    flags = f"{form} --load {root} --ckpt-step 1"
    (rest,) = pretrain(tmp_path, corpus, f"{JOB} {flags} --no-save-optim")
    assert rest.losses[2] == whole.losses[2]
    assert rates(rest) == rates(whole)[1:]
    refused(flags, "holds no optimizer state")


@slow
@pytest.mark.parametrize("order", [1, -1])
def test_experts_load_whether_layers_are_stacked_or_numbered(saved, tmp_path, corpus, order):
    flags = f"{LLAMA} {NO_DROPOUT} --num-layers 2 --num-experts 2 --use-distributed-optimizer"
    before, after = ("--moe-layer-freq 1", "--moe-layer-freq [1,1]")[::order]
    root, (whole,) = saved(f"{flags} {before}")
    (rest,) = pretrain(tmp_path, corpus, f"{JOB} {flags} {after} --load {root} --ckpt-step 1")
    assert rest.losses == {number: whole.losses[number] for number in (2, 3)}


def _as_an_earlier_release():
    def save(original, *args, **kwargs):
        from megatron.training import get_args

        vars(get_args()).pop(residuals.TAKES_EFFECT, None)
        return original(*args, **kwargs)

    wrap("megatron.training.checkpointing.save_checkpoint", save)


@slow
def test_a_flag_that_had_no_effect_does_not_gain_one_in_mid_run(saved, refused, tmp_path, corpus):
    flag = "--apply-residual-connection-post-layernorm"
    root, whole = saved(flag)
    assert_identical(pretrain(tmp_path, corpus, f"{JOB} {flag} --load {root} --ckpt-step 2"), whole)
    pretrain(tmp_path, corpus, f"{JOB} {flag} --save old", setup=_as_an_earlier_release)
    refused(f"{flag} --load old --ckpt-step 2", "had no effect")


@slow
def test_a_save_while_fp16_overflows_resumes(saved, tmp_path, corpus):
    form = "--fp16 --ckpt-format torch --use-distributed-optimizer"
    root, (whole,) = saved(form)
    (rest,) = pretrain(tmp_path, corpus, f"{JOB} {form} --load {root} --ckpt-step 1")
    assert rest.loss_scale == whole.loss_scale < 2**32


@slow
@pytest.mark.skipif(release.at_least("0.13"), reason="later releases build no dense model")
def test_a_dense_model_is_upcycled(saved, tmp_path, corpus):
    form = f"{LLAMA} {NO_DROPOUT}"
    root, (dense,) = saved(form)
    flags = f"{JOB} {form} --load {root} --ckpt-step 2 --save moe --moe-use-upcycling"
    log = train(tmp_path, corpus, f"{flags} --vocab-size 500 --num-experts 2 --moe-router-topk 2")
    assert losses(log)[0] == pytest.approx(dense.losses[3], rel=0.01)


def _with_the_unused_output_weight(folder, argv):
    from mindspeed_ext.patches.checkpoints import tied_output

    tied_output._was_saved = lambda: True
    run_script(folder, argv)


MTP = f"{JOB} {NO_DROPOUT} --num-layers 2 --mtp-num-layers 1 --position-embedding-type rope"
PP2 = "--pipeline-model-parallel-size 2"


@slow
def test_tied_multi_token_prediction_saves_under_pp(tmp_path, corpus):
    flags = f"{MTP} --use-distributed-optimizer --overlap-grad-reduce"
    whole = pretrain(tmp_path, corpus, f"{flags} {PP2} --save saved", 2)
    flags += " --load saved --ckpt-step 1"
    assert_identical(pretrain(tmp_path, corpus, f"{flags} {PP2}", 2), whole)
    assert_close(whole, pretrain(tmp_path, corpus, MTP))


@slow
def test_a_torch_checkpoint_with_the_unused_output_weight_resumes(tmp_path, corpus):
    flags = f"{MTP} {PP2} --use-distributed-optimizer --ckpt-format torch"
    argv = arguments(corpus, f"{flags} --save saved")
    run_ranks(_with_the_unused_output_weight, 2, tmp_path, argv)
    whole = (tmp_path / "rank1.log").read_text()
    rest = train(tmp_path, corpus, f"{flags} --load saved --ckpt-step 2", 2)
    assert losses(rest) == losses(whole)[2:] != []
