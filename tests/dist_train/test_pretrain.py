"""The example, through Megatron's own training loop."""

import os
import re
import runpy
import shutil
import socket
import subprocess
import sys

import pytest

from mindspeed_ext.local_ranks import loopback_environment
from mindspeed_ext.patches import release
from tests.dist_train import configs
from tests.ranks import RankError, run_ranks
from tests.training.launch import EXAMPLE, losses

pytestmark = pytest.mark.skipif(not release.has_training(), reason="needs megatron.training")

SCRIPT = EXAMPLE.with_name("pretrain_captioner.py")
BASE = """
    --num-layers 2 --hidden-size 32 --num-attention-heads 4 --normalization RMSNorm
    --hidden-dropout 0 --attention-dropout 0 --position-embedding-type rope --disable-bias-linear
    --untie-embeddings-and-output-weights --tokenizer-type NullTokenizer --vocab-size 127
    --seq-length 12 --max-position-embeddings 12 --micro-batch-size 2 --global-batch-size 8
    --train-iters 4 --lr 1e-2 --adam-eps 1e-4 --log-interval 1 --eval-interval 100 --eval-iters 1
    --num-workers 0 --calculate-per-token-loss
"""


def _vary_images(digits, balanced):
    """Two samples in five lose their image."""
    stock = digits.__getitem__

    def count(self, index):
        return int(index % 5 > 1)

    digits.__getitem__ = lambda self, i: (
        (item := stock(self, i)) | {"vit": (item["vit"][0], count(self, i))}
    )
    if balanced:
        digits.sample_cost = count


def _run(folder, argv):
    """The example, from weights that do not depend on the layout."""
    from mindspeed_ext.parity.model import set_initial_weights

    os.chdir(folder)
    with open(f"rank{os.environ['RANK']}.log", "w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
        sys.stdout, sys.argv = log, [str(SCRIPT), *(word for word in argv if word != "--balanced")]
        script = runpy.run_path(str(SCRIPT))["main"].__globals__
        provider = script["model_provider"]

        def seeded(*args, **kwargs):
            model = provider(*args, **kwargs)
            set_initial_weights([model])
            return model

        script["model_provider"] = seeded
        _vary_images(script["Digits"], balanced="--balanced" in argv)
        try:
            script["main"]()
        finally:
            sys.stdout = sys.__stdout__


def train(folder, words, flags="", **extras):
    """The last rank's log. Without `words`, one process holds both models."""
    folder.mkdir(exist_ok=True)
    size, argv = configs.world_size(words) or 1, [*BASE.split(), *flags.split()]
    if words:
        argv += ["--dist-train", "--dist-train-config", configs.write(folder, words, **extras)]
    run_ranks(_run, size, folder, argv, timeout=100)
    return (folder / f"rank{size - 1}.log").read_text()


def logged(log, name):
    return [float(x) for x in re.findall(rf"{name}: *([-+.\deE]+)", log)]


def progress(log, since=0):
    """Figures from iteration `since` on. Some releases log a run's second loss as a mean of two."""
    assert len(losses(log)) > since
    return [losses(log)[since], *logged(log, "grad norm")[since:], *logged(log, "lm loss value")]


@pytest.mark.lane
def test_loop_logs_what_one_process_does(tmp_path):
    flags = "--log-params-norm --log-num-zeros-in-grad --timing-log-level 2"
    alone = train(tmp_path / "alone", "", flags)
    for words, more in (
        ("vit:2 gpt:1", ""),
        ("vit:gpt gpt:2,pp2", "--micro-batch-size 1 --balanced"),
    ):
        split = train(tmp_path / "split", words, f"{flags} {more}")
        assert len(losses(split)) == 4
        assert losses(split) == pytest.approx(losses(alone), rel=1e-5)
        for name in ("grad norm", "params norm", "num zeros", "lm loss value"):
            assert logged(split, name) == pytest.approx(logged(alone, name), rel=1e-3), name
            assert logged(split, name)
        assert re.search(r"backward-compute \.*: \(", split)
    assert "Balancing each global batch" in (tmp_path / "split" / "rank0.log").read_text()


@pytest.mark.slow
def test_documents_stay_apart_in_the_text_model(tmp_path):
    flags = "--vocab-size 102 --init-method-std 0.3"  # by release, "e" or "f" ends a document
    whole = losses(train(tmp_path / "whole", "", flags))
    flags += " --reset-attention-mask"
    alone = losses(train(tmp_path / "alone", "", flags))
    assert alone != pytest.approx(whole, rel=1e-4)
    for words, more in (("vit:1 gpt:2,cp2", ""), ("vit:gpt gpt:2,pp2", "--balanced")):
        split = train(tmp_path / "split", words, f"{flags} --micro-batch-size 1 {more}")
        assert losses(split) == pytest.approx(alone, rel=1e-5)


def resumed(folder, first, second, flags, only_second=""):
    """A whole run, and one that goes on after it died while the GPT was saving iteration 4."""
    saved = folder / "saved"
    tracker = saved / "latest_checkpointed_iteration.txt"
    flags += f" --save {saved} --load {saved} --save-interval 2"
    whole = train(folder / "whole", first, flags)
    assert tracker.read_text() == "4"
    tracker.write_text("2")
    shutil.rmtree(saved / "gpt" / "iter_0000004")
    rest = train(folder / "rest", second, f"{flags} {only_second}")
    assert tracker.read_text() == "4"
    return progress(rest), progress(whole, since=2)


def test_torch_dist_resumes_under_another_placement(tmp_path):
    newer = release.at_least("0.13")
    flags = "--use-distributed-optimizer" + " --dist-ckpt-optim-fully-reshardable" * newer
    rng = "" if newer else "--no-load-rng"
    rest, whole = resumed(tmp_path, "vit:1 gpt:2", "vit:gpt gpt:2,pp2", flags, rng)
    assert rest == pytest.approx(whole, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "form"),
    [
        ("vit:1,frozen gpt:2", "torch_dist"),
        ("vit:2 gpt:1", "torch"),
        ("vit:gpt gpt:2,tp2", "torch_dist"),
    ],
)
@pytest.mark.long
def test_distributed_optimizer_resumes_exactly(tmp_path, words, form):
    flags = f"--ckpt-format {form} --use-distributed-optimizer --bf16 --timing-log-level 2"
    flags += " --hidden-dropout 0.1" * (form != "torch")  # `torch` keeps one replica's seeds
    flags += " --overlap-grad-reduce --overlap-param-gather"
    flags += " --micro-batch-size 1 --dataloader-type cyclic --balanced" * ("vit:gpt" in words)
    rest, whole = resumed(tmp_path, words, words, flags)
    assert rest == whole


def _set_up(argv):
    import torch
    from megatron.core import parallel_state
    from megatron.core.datasets import blended_megatron_dataset_builder as builder
    from megatron.training import arguments, initialize

    from mindspeed_ext.errors import ConfigError

    sys.argv = ["x", *BASE.split(), *argv]
    config = arguments.core_transformer_config_from_args(
        arguments.validate_args(arguments.parse_args())
    )
    parallel_state.initialize_model_parallel()
    initialize._set_random_seed(5)
    with pytest.raises(ConfigError, match="need the same seq_length"):
        builder.BlendedMegatronDatasetBuilder.build(None)
    return config.num_moe_experts, config.num_query_groups, torch.initial_seed()


def test_sub_models_get_their_own_experts_query_groups_and_seeds(tmp_path):
    vit = {"args": {"num_experts": None, "num_query_groups": 2, "seq_length": 8}}
    argv = [
        "--num-experts",
        "2",
        "--moe-ffn-hidden-size",
        "16",
        "--dist-train",
        "--dist-train-config",
    ]
    found = run_ranks(_set_up, 2, [*argv, configs.write(tmp_path, "vit:1 gpt:1", vit=vit)])
    assert found == [(None, 2, 5), (2, 4, 100_005)]


@pytest.mark.slow
def test_shuffled_samples_meet_their_images_in_a_moe_backbone(tmp_path):
    flags = "--dataloader-type cyclic --moe-aux-loss-coeff 0 --moe-token-dispatcher-type alltoall"
    alone = train(tmp_path / "alone", "", f"{flags} --num-experts 2 --micro-batch-size 4")
    split = train(tmp_path / "split", "vit:1 gpt:2,ep2", flags, gpt={"args": {"num_experts": 2}})
    assert len(losses(split)) == 4
    assert losses(split) == pytest.approx(losses(alone), rel=1e-5)


def _refusals(folder, cases):
    from megatron.training import arguments

    from mindspeed_ext.errors import ConfigError

    found = []
    for words, flags, _ in cases:
        path = configs.write(folder / os.environ["RANK"], words)
        sys.argv = ["x", *BASE.split(), "--dist-train", "--mm-model", path, *flags.split()]
        with pytest.raises(ConfigError) as error:
            arguments.validate_args(arguments.parse_args())
        found.append(str(error.value))
    sys.argv.remove("--dist-train")
    with pytest.raises(ConfigError, match="--mm-model needs --dist-train"):
        arguments.parse_args()
    return found


def test_every_rank_refuses_what_one_sub_model_cannot_do(tmp_path):
    cases = [
        ("vit:1 gpt:1", "", r"vit 1 \+ gpt 1 = 2, but the job has 3"),
        ("vit:2 gpt:1", "--micro-batch-size 1", "'vit'.* = 1 samples, which its DP 2"),
        ("vit:2 gpt:1", "--global-batch-size 7", "--global-batch-size 7 is not divisible"),
        ("vit:gpt gpt:3,tp1,pp3", "--num-layers 3", "'vit'.*8 is not divisible.* 6 or 12"),
        ("vit:gpt gpt:3", "--global-batch-size 6 --iterations-to-skip 1", "shares with --iter"),
        ("vit:1 gpt:2,tp2", "--num-attention-heads 1", "'gpt'.*heads 1 is not divisible by TP 2"),
        ("vit:1 gpt:2,ep2", "", "'gpt'.*num_experts"),
        (
            "vit:1 gpt:2,pp2",
            "--num-layers-per-virtual-pipeline-stage 1",
            "support --num-layers-per",
        ),
        (
            "vit:1 gpt:2,pp2",
            "--num-layers 4 --decoder-first-pipeline-num-layers 1",
            r"models\.json:\d+.*'vit'",
        ),
        ("vit:2 gpt:1", "--async-save", "support --async-save"),
        ("vit:2 gpt:1", "--optimization-level 1", "needs --optimization-level 2"),
    ]
    for found in run_ranks(_refusals, 3, tmp_path, cases, timeout=100):
        for message, (_, _, pattern) in zip(found, cases, strict=True):
            assert re.search(pattern, message)


def _parse(argv):
    from megatron.training import arguments

    def own_flags(parser):
        parser.add_argument("--mm-model", default="the script's")
        return parser

    sys.argv = ["x", *BASE.split(), *argv]
    args = arguments.validate_args(arguments.parse_args(own_flags))
    names = "micro_batch_size data_parallel_size pipeline_model_parallel_size num_layers"
    return [
        getattr(args, name) for name in (*names.split(), "ffn_hidden_size", "global_batch_size")
    ]


def test_settings_reach_args_before_anything_is_derived(tmp_path):
    shape = {"args": {"num_layers": 1, "hidden_size": 8}}
    path = configs.write(tmp_path, "vit:2,main gpt:2,pp2", vit=shape)
    found = run_ranks(_parse, 4, ["--dist-train", "--mm-model", path], timeout=100)
    assert found == [[2, 2, 1, 1, 32, 8]] * 2 + [[4, 1, 2, 2, 128, 8]] * 2


def _run_with_failing_save(folder, argv):
    import torch

    if os.environ["RANK"] == "1":
        save = torch.save
        torch.save = lambda state, path: save(state, "/" if "0000004" in str(path) else path)
    _run(folder, argv)


@pytest.mark.slow
def test_an_iteration_is_not_saved_until_every_sub_model_has(tmp_path):
    argv = f"{BASE} --ckpt-format torch --save saved --save-interval 2 --dist-train".split()
    argv += ["--dist-train-config", configs.write(tmp_path, "vit:1 gpt:1")]
    with pytest.raises(RankError, match="rank 1"):
        run_ranks(_run_with_failing_save, 2, tmp_path, argv, timeout=200)
    assert (tmp_path / "saved" / "latest_checkpointed_iteration.txt").read_text() == "2"


@pytest.mark.slow
@pytest.mark.long
def test_two_nodes_learn_and_end_with_an_error_when_a_rank_is_killed(tmp_path):
    import psutil

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    job = [str(SCRIPT), *BASE.split(), "--train-iters", "100000", "--dist-train"]
    job += ["--dist-train-config", configs.write(tmp_path, "vit:1 gpt:1")]
    launch = f"-m torch.distributed.run --nnodes 2 --master-addr 127.0.0.1 --master-port {port}"
    with open(tmp_path / "vit.log", "w") as log:
        nodes = [
            subprocess.Popen(
                [sys.executable, *launch.split(), f"--node-rank={rank}", *job],
                cwd=tmp_path,
                env=os.environ | loopback_environment(),
                stdout=subprocess.PIPE if rank else log,
                stderr=subprocess.STDOUT,
                text=True,
            )
            for rank in range(2)
        ]
    try:
        seen = []
        while len(seen) < 40 and (line := nodes[1].stdout.readline()):
            seen += losses(line)
        assert len(seen) == 40
        assert seen[-1] < seen[0] / 2
        psutil.Process(nodes[0].pid).children()[0].kill()
        nodes[1].communicate(timeout=120)
        assert all(node.wait(120) != 0 for node in nodes)
    finally:
        for node in nodes:
            node.terminate()
            node.wait()


def _balance_refusals(path):
    from megatron.core import parallel_state
    from megatron.training import arguments

    from mindspeed_ext.errors import ConfigError
    from mindspeed_ext.patches.dist_train import samplers

    sys.argv = ["x", *BASE.split(), "--dist-train", "--mm-model", path]
    args = arguments.validate_args(arguments.parse_args())
    parallel_state.initialize_model_parallel()
    with pytest.raises(ConfigError, match="of every sub-model, or of none"):
        samplers._check_agreement([args.rank == 0])

    def whole(**changes):
        return samplers._needs_whole("gpt", type(args)(**vars(args) | changes))

    moe = {"num_experts": 2, "moe_aux_loss_coeff": 0}
    assert not whole() and not whole(**moe)
    assert whole(calculate_per_token_loss=False)
    for name in ("moe_aux_loss_coeff", "moe_z_loss_coeff", "moe_expert_capacity_factor"):
        assert whole(**moe | {name: 0.5})
    with pytest.raises(ConfigError, match="global_aux_loss in 'gpt'"):
        whole(num_experts=2, moe_aux_loss_coeff=1, moe_router_load_balancing_type="global_aux_loss")


def test_balance_keeps_microbatches_whole_or_refuses_where_the_gradient_would_change(tmp_path):
    run_ranks(_balance_refusals, 2, configs.write(tmp_path, "vit:1 gpt:1"), timeout=100)
