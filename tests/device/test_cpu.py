"""Code written for CUDA and NCCL, on the CPU and gloo."""

import hashlib
import inspect
import os
import threading
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist

from tests.ranks import run_ranks

pytestmark = pytest.mark.lane


def check_tensors():
    for device in ("cuda", "cuda:1", torch.device("cuda", 0), torch.cuda.current_device()):
        made = [
            torch.zeros(2, device=device, pin_memory=True),
            torch.ones(2).to(device, torch.float16),
            torch.ones(2).to(device=device).pin_memory().cuda(device),
            torch.nn.Linear(2, 2, device=device).to(device).cuda().weight,
        ]
        assert {tensor.device.type for tensor in made} == {"cpu"}
    half = torch.ones(1, dtype=torch.bfloat16)
    assert half.type() == "torch.cuda.BFloat16Tensor"
    assert torch.ones(1).type(half.type()).dtype == torch.bfloat16
    with torch.device("meta"):
        assert torch.empty(1).is_meta


def check_yarn():
    from megatron.core.models.common.embeddings import YarnRotaryEmbedding
    from megatron.core.parallel_state import initialize_model_parallel

    initialize_model_parallel()
    angles, _ = YarnRotaryEmbedding(8, scaling_factor=2)(4)
    assert angles.shape == (4, 1, 1, 8)


def check_rng_tracker():
    from megatron.core.tensor_parallel import get_cuda_rng_tracker

    tracker = get_cuda_rng_tracker()
    tracker.add("stream", 5)
    torch.cuda.manual_seed(9)
    draws = []
    for _ in range(2):
        with tracker.fork("stream"):
            draws.append(torch.rand(1))
    assert torch.equal(torch.cat(draws), torch.rand(2, generator=torch.Generator().manual_seed(5)))
    assert torch.equal(torch.rand(2), torch.rand(2, generator=torch.Generator().manual_seed(9)))


def check_collectives():
    group, rank = dist.new_group(backend="nccl"), dist.get_rank()
    assert dist.get_backend(group) == "gloo"
    mine = torch.arange(4.0) * (rank + 1)

    mean = mine.clone()
    dist.all_reduce(mean, op=dist.ReduceOp.AVG, group=group, async_op=True).wait()
    assert mean.tolist() == [0, 1.5, 3, 4.5]
    part = torch.empty(2)
    dist.reduce_scatter_tensor(part, mine.view(2, 2), op=dist.ReduceOp.AVG, group=group)
    assert torch.equal(part, mean.chunk(2)[rank])
    stacked = torch.empty(2, 4)
    dist.all_gather_into_tensor(stacked, mine, group=group)
    assert stacked.tolist() == [[0, 1, 2, 3], [0, 2, 4, 6]]

    uneven = [torch.empty(0), torch.empty(3)]
    dist.all_gather(uneven, mine[: 3 * rank], group=group)
    assert [t.tolist() for t in uneven] == [[], [0, 2, 4]]
    total = torch.empty(1 + 2 * rank)
    dist.reduce_scatter(total, list(mine.split([1, 3])), group=group)
    assert total.tolist() == [[0], [3, 6, 9]][rank]
    swapped = [torch.empty(2), torch.empty(2)]
    dist.all_to_all(swapped, list(mine.chunk(2)), group=group, async_op=True).wait()
    assert torch.cat(swapped).tolist() == [[0, 1, 0, 2], [2, 3, 4, 6]][rank]


def check_unknown_arguments_reach_torch():
    from mindspeed_ext.megatron_adaptor import patch_manager

    def later_torch(original, *args, new_keyword=None, **kwargs):
        if new_keyword is not None:
            new_keyword.append("arrived")
        return original(*args, **kwargs)

    rank, one, two = dist.get_rank(), torch.ones(1), torch.ones(2)
    calls = [
        ("all_reduce", one),
        ("reduce_scatter_tensor", one, two),
        ("all_gather_into_tensor", two, one),
        ("all_gather", [one, one], one),
        ("all_gather", [one, two], [one, two][rank]),
        ("reduce_scatter", one, [one, one]),
        ("all_to_all", [one, one], [one, one]),
        ("barrier",),
        ("new_group",),
    ]
    for name in {name for name, *_ in calls} - {"all_to_all"} | {"all_to_all_single"}:
        patch_manager.register_patch(
            f"torch.distributed.{name}", later_torch, mode="wrap", order=-9
        )
    patch_manager.apply_patches()
    for name, *args in calls:
        getattr(dist, name)(*args, new_keyword=(seen := []))
        assert seen == ["arrived"], name


def check_every_stand_in_for_torch_takes_any_keyword():
    from mindspeed_ext.megatron_adaptor import patch_manager

    closed = [
        patch.target
        for patch in patch_manager.patches
        if patch.target.startswith("torch.")
        and patch.mode == "replace"
        and inspect.isfunction(patch.fn)
        and not inspect.getfullargspec(patch.fn).varkw
    ]
    assert closed == []


def check_send_outlives_its_tensor():
    size = 4_000_000
    if dist.get_rank() == 0:
        tensor = torch.ones(size)
        work = dist.isend(tensor, 1)
        tensor.data = torch.empty(1)
        torch.zeros(size)
        dist.barrier()
        work.wait()
    else:
        dist.barrier()
        dist.recv(tensor := torch.empty(size), 0)
        assert tensor.sum() == size


def check_groups_share_a_polling_thread_and_keep_their_timeouts():
    threads = psutil.Process().num_threads()
    groups = [dist.new_group(timeout=timedelta(seconds=n)) for n in (60, 1)]
    assert psutil.Process().num_threads() == threads + 2 * len(groups)  # their workers alone
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError, match="Timed out waiting 1000ms"):
            dist.all_reduce(torch.ones(1), group=groups[1])
    dist.all_reduce(total := torch.ones(1), group=groups[0])
    assert total == 2


def check_groups_in_any_order():
    groups = [dist.new_group(timeout=timedelta(seconds=10)) for _ in range(4)]
    totals = [torch.tensor([number]) for number in range(4)]
    order = range(4) if dist.get_rank() else reversed(range(4))
    for work in [dist.all_reduce(totals[n], group=groups[n], async_op=True) for n in order]:
        work.wait()
    assert torch.cat(totals).tolist() == [0, 2, 4, 6]


def test_groups_that_connect_at_once_or_on_first_use(monkeypatch):
    assert run_ranks(check_groups_in_any_order, 2) == [None, None]  # starts the fork server too
    monkeypatch.setenv("TORCH_GLOO_LAZY_INIT", "1")
    assert run_ranks(check_groups_in_any_order, 2) == [None, None]


def check_a_fork_waits_for_a_thread_that_runs_outside_the_interpreter():
    from mindspeed_ext.device.cpu import workers

    workers._MOST_SECONDS = 60
    digest = hashlib.sha256()
    threading.Thread(target=digest.update, args=(data := bytes(50_000_000),)).start()
    if not (child := os.fork()):
        os._exit(digest.digest() != hashlib.sha256(data).digest())
    assert os.waitpid(child, 0)[1] == 0


def check_undo():
    from mindspeed_ext.megatron_adaptor import patch_manager

    patch_manager.remove_patches()
    assert torch.ones(1).type() == "torch.FloatTensor"
    assert torch.empty is torch._C._VariableFunctions.empty
    assert torch.cuda.Stream is torch.cuda.streams.Stream


@pytest.mark.parametrize(
    "check",
    [
        check_tensors,
        check_yarn,
        check_rng_tracker,
        check_collectives,
        check_unknown_arguments_reach_torch,
        check_every_stand_in_for_torch_takes_any_keyword,
        check_send_outlives_its_tensor,
        check_groups_share_a_polling_thread_and_keep_their_timeouts,
        check_a_fork_waits_for_a_thread_that_runs_outside_the_interpreter,
        check_undo,
    ],
)
@pytest.mark.smoke
def test_on_two_ranks(check):
    assert run_ranks(check, 2) == [None, None]
