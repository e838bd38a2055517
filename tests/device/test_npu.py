"""The NPU device, on the emulator."""

import gzip
import importlib
import inspect
import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from mindspeed_ext.errors import ConfigError
from tests.npu_emulator import counts, testing
from tests.npu_emulator.testing import on_npu

pytestmark = pytest.mark.lane


def install():
    return importlib.import_module("mindspeed_ext.megatron_adaptor")


def start_world(size=1):
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=size)


@on_npu
def test_cuda_names_reach_the_npu():
    install()
    names = {torch.float32: "Float", torch.float16: "Half", torch.bfloat16: "BFloat16"}
    for dtype, name in names.items():
        tensor = torch.empty(2, dtype=dtype, device=torch.cuda.current_device())
        assert (tensor.device.type, tensor.is_cuda) == ("npu", True)
        assert tensor.type() == f"torch.cuda.{name}Tensor"
    assert torch.empty(2).type() == "torch.FloatTensor"
    assert torch.cuda.get_device_capability() == (8, 0)
    properties = torch.cuda.get_device_properties(torch.device("cuda:0"))
    assert (properties.major, properties.name) == (8, "Ascend910B1")
    assert torch.cuda.device_memory_used() == properties.total_memory - torch.npu.mem_get_info()[0]
    assert torch.cuda.Stream(priority=torch.cuda.Stream.priority_range()[1]).device.type == "npu"


@on_npu
def test_megatron_starts_on_hccl_and_the_npu_generator():
    manager = install().patch_manager
    manager.import_targets()
    assert "waiting for import" not in {manager.state(patch) for patch in manager.patches}
    megatron_builds_hccl_groups()
    megatron_switches_the_npu_generator()
    the_straggler_log_stays_on_the_device()
    if importlib.util.find_spec("megatron.training"):
        from megatron.training.dist_signal_handler import get_device

        assert (get_device(), get_device(0)) == (torch.device("npu"), torch.device("npu:0"))


def megatron_builds_hccl_groups():
    from megatron.core import parallel_state

    start_world(4)
    parallel_state.initialize_model_parallel(2, create_gloo_process_groups=False)
    assert dist.get_backend(parallel_state.get_tensor_model_parallel_group()) == "hccl"
    assert dist.get_backend(dist.new_group([0, 1], backend="nccl")) == "hccl"


def megatron_switches_the_npu_generator():
    from megatron.core import tensor_parallel

    tensor_parallel.model_parallel_cuda_manual_seed(7)
    assert torch.npu.initial_seed() == 7
    with tensor_parallel.get_cuda_rng_tracker().fork():
        assert torch.npu.initial_seed() == 7 + 2718
    assert torch.npu.initial_seed() == 7


def the_straggler_log_stays_on_the_device():
    from megatron.core.utils import StragglerDetector

    detector = StragglerDetector()
    detector.configure(world=4, rank=1, enabled=True, prefill=0)  # only rank 0 opens a port
    assert torch.empty(1, device=detector.dev).device.type == "npu"
    assert torch.cuda.temperature() == torch.cuda.power_draw() == torch.cuda.clock_rate() == 0


@on_npu
def test_an_fp64_router_is_refused():
    with pytest.raises(ConfigError, match="--moe-router-dtype fp64"):
        install().configure(moe_router_dtype="fp64")


@on_npu
def test_compile_is_eager_unless_a_backend_is_named():
    install()
    assert torch.compile(torch.relu) is torch.compile(dynamic=False)(torch.relu) is torch.relu
    assert torch.compile(install, backend="eager") is not install


@on_npu
def test_a_checkpoint_path_may_contain_cuda(tmp_path):
    install()
    path = str(tmp_path / "from_cuda.pt")
    torch.save([3], path)
    assert torch.load(path) == [3]
    assert torch.load(path, mmap=True) == torch.load(tmp_path / "from_cuda.pt", mmap=True) == [3]


@on_npu
def test_nvtx_ranges_nest():
    install()
    nvtx = torch.cuda.nvtx
    with nvtx.range("outer"):
        assert (nvtx.range_push("inner"), nvtx.range_pop()) == (1, 1)
    assert nvtx.range_pop() == -1


@on_npu
def test_the_profiler_takes_megatrons_calls(tmp_path):
    import torch_npu

    install()
    schedule = torch.profiler.schedule(wait=1, warmup=1, active=1, repeat=1)
    profiler = torch.profiler.profile(schedule=schedule, execution_trace_observer=None)
    assert isinstance(profiler, torch_npu.profiler.profile)
    assert (profiler.schedule, profiler.execution_trace_observer) == (schedule, None)
    if "execution_trace_observer" not in inspect.signature(torch_npu.profiler.profile).parameters:
        with pytest.raises(ConfigError, match="chakra"):
            torch.profiler.profile(execution_trace_observer=object())

    # Only CANN can record and analyse a trace.
    profiler.prof_if.prof_path = str(tmp_path)
    profiler.prof_if.analyse = lambda kind, path: (tmp_path / path).write_text("[1]")
    profiler.export_chrome_trace(str(tmp_path / "rank-0.json.gz"))
    assert [gzip.decompress(path.read_bytes()) for path in tmp_path.iterdir()] == [b"[1]"]


def reduce_times():
    results = {}
    for name in ("SUM", "AVG", "MIN", "MAX"):
        time = torch.tensor(1.8e9 + 0.25 * dist.get_rank(), dtype=torch.float64, device="cuda")
        dist.all_reduce(time, getattr(dist.ReduceOp, name))
        results[name] = time.item()
    with pytest.raises(ConfigError, match="float64"):
        dist.all_reduce(time, op=dist.ReduceOp.BAND)
    return results


def test_float64_is_reduced_exactly_although_hccl_cannot():
    expected = {"SUM": 3.6e9 + 0.25, "AVG": 1.8e9 + 0.125, "MIN": 1.8e9, "MAX": 1.8e9 + 0.25}
    assert testing.run_ranks(reduce_times, 2) == [expected] * 2


def swap_two_tensors():
    peer = 1 - dist.get_rank()
    sent = [torch.full((3,), 10.0 * dist.get_rank() + n).npu() for n in range(2)]
    received = [torch.empty_like(tensor) for tensor in sent]
    batch = [dist.P2POp(dist.isend, tensor, peer) for tensor in sent]
    batch += [dist.P2POp(dist.irecv, tensor, peer) for tensor in received]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    return [tensor[0].item() for tensor in received]


def test_a_batch_may_hold_two_sends_for_one_peer():
    assert testing.run_ranks(swap_two_tensors, 2) == [[10, 11], [0, 1]]


@pytest.mark.parametrize(
    ("minutes", "variables", "expected"),
    [
        (10, {}, ("600", "580")),
        (1, {}, ("120", "68")),
        (600, {}, ("7200", "17340")),
        (10, {"HCCL_CONNECT_TIMEOUT": "1800"}, ("1800", "580")),
    ],
)
@on_npu
def test_hccl_waits_as_long_as_the_job_unless_told_otherwise(minutes, variables, expected):
    install()
    os.environ.update(variables)
    wait = timedelta(minutes=minutes)
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, timeout=wait)
    assert (os.environ["HCCL_CONNECT_TIMEOUT"], os.environ["HCCL_EXEC_TIMEOUT"]) == expected


@on_npu
def test_the_loader_drains_the_device_before_it_forks_workers():
    install()
    from torchdata.stateful_dataloader import StatefulDataLoader

    with counts.counting() as counted:
        batches = iter(
            StatefulDataLoader(range(4), 4, num_workers=1, multiprocessing_context="fork")
        )
    assert counted.total("synchronisations") == 1
    assert next(batches).tolist() == [0, 1, 2, 3]
