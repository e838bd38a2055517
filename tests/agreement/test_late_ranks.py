"""A rank is late: at start-up the error names it, and in a collective the group."""

import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from mindspeed_ext.agreement import rendezvous
from tests.ranks import run_ranks

pytestmark = pytest.mark.lane


def _error(call, *args, **kwargs):
    with pytest.raises(RuntimeError) as caught:
        call(*args, **kwargs)
    return str(caught.value)


def _late_at_start_up():
    from megatron.core import parallel_state

    if dist.get_rank() == 1:
        dist.barrier()
    error = _error(parallel_state.initialize_model_parallel, distributed_timeout_minutes=0.005)
    if dist.get_rank() == 0:
        dist.barrier()
    return error


def test_a_rank_that_is_late_at_start_up_is_named_on_all_ranks():
    first, second = run_ranks(_late_at_start_up, 2)
    assert first == second
    assert first.startswith("rank 1 did not reach the set-up of the process groups within 0.3 s")


def _coalesced(group):
    with dist._coalescing_manager(group, async_ops=True) as manager:
        dist.all_reduce(torch.ones(1), group=group)
    manager.wait()


def _late_in_collectives():
    from megatron.core import parallel_state

    one, two = torch.ones(1), torch.ones(2)
    calls = [
        lambda group: dist.all_reduce(one, group=group),
        lambda group: dist.all_reduce(one, group=group, async_op=True).wait(),
        lambda group: dist.reduce_scatter_tensor(one, two, group=group),
        lambda group: dist.all_gather_object([0, 0], 0, group),
        lambda group: dist.barrier(group),
        lambda group: dist.recv(one, 1, group),
        lambda group: dist.batch_isend_irecv([dist.P2POp(dist.irecv, one, 1, group)])[0].wait(),
        _coalesced,
    ]
    dist.barrier()
    parallel_state.initialize_model_parallel(2, distributed_timeout_minutes=0.08)
    # A group for each call, because a timeout closes a group's connections.
    name = parallel_state.get_tensor_model_parallel_group().group_desc
    groups = [parallel_state.create_group([0, 1], group_desc=name) for _ in calls]
    with ThreadPoolExecutor(len(calls)) as pool:
        errors = list(pool.map(_error, calls, groups)) if dist.get_rank() == 0 else []
    dist.barrier()
    return errors


@pytest.mark.smoke
def test_a_collective_that_times_out_names_its_group():
    errors = run_ranks(_late_in_collectives, 2, timeout=60)[0]
    assert len(errors) == 8
    for error in errors:
        assert "Timed out" in error
        assert error.endswith(
            "on rank 0, in the group TENSOR_MODEL_PARALLEL_GROUP, of ranks [0,1]."
        )


class _Counting(dist.Store):
    """Passes requests on to a real store, and notes their names and sizes."""

    def __init__(self, store):
        super().__init__()
        self.requests = []
        for name in ("add", "set", "get", "append", "wait", "check", "compare_set"):
            setattr(self, name, self._noting(name, getattr(store, name)))

    def _noting(self, name, method):
        def request(*args):
            self.requests.append((name, len(repr(args))))
            return method(*args)

        return request


def test_a_rank_makes_as_few_requests_in_a_large_world_and_only_one_sends_its_settings():
    listener = socket.create_server(("127.0.0.1", 0))  # torch would listen on all addresses
    address = listener.getsockname()
    server = dist.TCPStore(
        *address, is_master=True, master_listen_fd=listener.detach(), use_libuv=False
    )
    stores = [_Counting(dist.TCPStore(server.host, server.port)) for _ in range(32)]
    settings, timeout = {"long": "x" * 10_000}, timedelta(minutes=1)
    with ThreadPoolExecutor(len(stores)) as pool:
        jobs = [
            pool.submit(rendezvous.compare, store, rank, len(stores), settings, timeout)
            for rank, store in enumerate(stores)
        ]
        assert [job.result() for job in jobs] == [None] * len(stores)
    assert max(len(store.requests) for store in stores) <= 10
    assert sum(name == "compare_set" for store in stores for name, _ in store.requests) == 1
    assert sum(size > 1000 for store in stores for _, size in store.requests) == 1
