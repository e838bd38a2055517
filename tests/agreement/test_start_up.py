"""Ranks that were started differently all stop, and say how they differ."""

import functools
import os
from argparse import ArgumentParser
from pathlib import Path

import pytest
import torch.distributed as dist

from mindspeed_ext.agreement.differences import first_difference
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.patches import release
from tests.ranks import run_ranks
from tests.training.conftest import corpus  # noqa: F401
from tests.training.launch import BASE, arguments, losses, needs_script, run_script

pytestmark = pytest.mark.lane
UNLIKE = "the ranks were not started alike: "
SUB_MODELS = "model_config:\n- {{name: vit, world_size: 1, {}}}\n- {{name: gpt, world_size: 1}}"
FILES = {
    "trained.yaml": SUB_MODELS.format("args: {num_layers: 2}"),
    "copy/trained.yaml": "# Another node's.\n" + SUB_MODELS.format("args: {num-layers: 2}"),
    "frozen.yaml": SUB_MODELS.format("args: {num_layers: 2}, forward_only: true"),
    "64.yaml": "tp: {hccl_buffer_size: 64}",
    "copy/64.json": '{"tp": {"hccl_buffer_size": 64}}',
    "more.yaml": "tp: {hccl_buffer_size: 64}\ndp: {hccl_buffer_size: 8}",
    "en/text.bin": "one",
    "copy/renamed.bin": "one",
    "de/text.bin": "uno",
    "en.txt": "1 en/text",
    "copy/en.txt": "1 copy/renamed",
    "de.txt": "1 de/text",
}


@pytest.fixture
def folder(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    return tmp_path


def _refusal(start, *args, **kwargs):
    from megatron.core import parallel_state

    try:
        start(*args, **kwargs)
    except ConfigError as error:
        return str(error).removeprefix(UNLIKE)
    parallel_state.destroy_model_parallel()
    return None


def _each(folder, start, cases):
    os.chdir(folder)
    return [_refusal(start, case[dist.get_rank()]) for case in cases]


def check(folder, start, cases):
    """A case is what each of two ranks gets, and how the error starts, if there is one."""
    first, second = run_ranks(_each, 2, folder, start, cases)
    assert first == second
    for (*_, expected), got in zip(cases, first, strict=True):
        assert got == expected or (got and expected and got.startswith(expected)), (got, expected)


@functools.cache
def _parser():
    from megatron.training import arguments

    return arguments.add_megatron_arguments(ArgumentParser())


def _from_the_command_line(flags):
    from megatron.core import parallel_state
    from megatron.training import arguments

    args = _parser().parse_args([*BASE.split(), *flags.split()])
    args.rank, args.world_size = dist.get_rank(), dist.get_world_size()
    arguments.validate_args(args)
    parallel_state.initialize_model_parallel()


@pytest.mark.skipif(not release.has_training(), reason="needs Megatron's parser")
def test_command_lines(folder):
    sub_models = "--dist-train --dist-train-config"
    context = "--context-parallel-size 2 --context-parallel-algo"
    own = "--rank-specific-args seed clip-grad"
    check(
        folder,
        _from_the_command_line,
        [
            ("--lr 1e-3", "--lr 0.001", None),
            ("--lr 1e-3", "--lr 2e-3", "--lr is 0.001 on rank 0, but 0.002 on rank 1."),
            ("--load a", "", '--load is "a" on rank 0, but unset on rank 1.'),
            ("--save b/ --save-interval 1", "--save ./b --save-interval 1", None),
            ("", "--micro-batch-size 1", "--micro-batch-size is 2 on rank 0, but 1 on rank 1."),
            ("", "--bf16", "--bf16 is false on rank 0, but true on rank 1."),
            ("", "--disable-bias-linear", "add_bias_linear (--disable-bias-linear) is true on"),
            (
                f"{context} ulysses_cp_algo",
                f"{context} megatron_cp_algo",
                '--context-parallel-algo is "ulysses_cp_algo" on rank 0, but "megatron_cp_algo"',
            ),
            (f"{sub_models} trained.yaml", f"{sub_models} copy/trained.yaml", None),
            (
                f"{sub_models} frozen.yaml",
                f"{sub_models} trained.yaml",
                "the --dist-train config: vit: forward_only is true on rank 0, but false on rank 1",
            ),
            ("--data-path en/text", "--data-path copy/renamed", None),
            ("--data-path en/text", "--data-path not/on/this/node", None),
            ("--data-path en/text", "--data-path de/text", "the content of --data-path is"),
            ("--data-path 1 en/text", "--data-path 2 en/text", 'item 1 of --data-path is "1" on'),
            ("--data-args-path en.txt", "--data-args-path copy/en.txt", None),
            ("--data-args-path en.txt", "--data-args-path de.txt", "the content of item 2 of"),
            (f"{own} --seed 1", f"{own} --seed 2 --clip-grad 3", None),
            (*["--rank-specific-args sead"] * 2, "--rank-specific-args: there is no argument sead"),
        ],
    )


def _from_a_program(flags):
    from megatron.core import parallel_state

    from mindspeed_ext.megatron_adaptor import repatch

    repatch(flags)
    parallel_state.initialize_model_parallel(flags.get("tp", 1))


@pytest.mark.smoke
def test_programs_without_a_command_line(folder):
    sub_models = {"dist_train": True, "dist_train_config": "trained.yaml"}
    check(
        folder,
        _from_a_program,
        [
            (
                {"tp": 2},
                {},
                "initialize_model_parallel's tensor_model_parallel_size is 2 on rank 0",
            ),
            ({}, {"optimization_level": 0}, "optimization_level is 2 on rank 0, but 0 on rank 1."),
            ({"a_frameworks_own": 0}, {"a_frameworks_own": 1}, None),
            ({"hccl_config": "64.yaml"}, {"hccl_config": Path("copy/64.json")}, None),
            (
                {"hccl_config": "64.yaml"},
                {"hccl_config": "more.yaml"},
                "the file of group options: dp: hccl_buffer_size is unset on rank 0, but 8 on",
            ),
            (
                sub_models,
                sub_models | {"dist_train_config": "frozen.yaml"},
                "the --dist-train config: vit: forward_only is false on rank 0, but true on",
            ),
        ],
    )


def _script(folder, argvs):
    return _refusal(run_script, folder, argvs[dist.get_rank()])


@needs_script
def test_a_script_stops_on_another_learning_rate_and_trains_on_nodes_that_differ(
    tmp_path,
    corpus,  # noqa: F811
):
    argvs = [arguments(corpus, "--train-iters 1 --eval-iters 0" + f) for f in ("", " --lr 1")]
    refusals = run_ranks(_script, 2, tmp_path, argvs)
    assert refusals == ["--lr is 0.01 on rank 0, but 1.0 on rank 1."] * 2

    by_node = "--tensorboard-dir logs --distributed-timeout-minutes 9 --no-mmap-bin-files"
    argvs[1] = arguments(corpus, f"--train-iters 1 --eval-iters 0 {by_node}")
    assert run_ranks(_script, 2, tmp_path, argvs) == [None, None]
    assert len(losses((tmp_path / "rank1.log").read_text())) == 1


def test_the_first_difference_is_short_at_any_world_size():
    usual = [rank for rank in range(4096) if rank != 9 and not 16 <= rank < 24]
    variants = [
        (usual, {"a": 1, "b": 1, "c": 1}),
        ([9], {"b": 2, "c": 2}),
        (range(16, 24), {"a": 1, "b": 3, "c": 1}),
    ]
    assert first_difference(variants) == (
        "b is 1 on 4087 ranks [0,1,2,...,4095], but 2 on rank 9, and 3 on ranks [16-23]"
    )
    assert len(first_difference([([rank], {"seed": rank}) for rank in range(4096)])) < 120
