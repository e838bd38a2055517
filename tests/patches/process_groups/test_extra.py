"""The groups that Megatron lacks, against the rank lists that MindSpeed documents."""

import pytest

from tests.patches.process_groups import worlds
from tests.ranks import run_ranks

pytestmark = pytest.mark.lane
ODD = [1, 3, 5, 7]
HYBRID = {"context_parallel_algo": "hybrid_cp_algo", "ulysses_degree_in_cp": 2}
OVERLAP = {"use_cp_send_recv_overlap": True}
#: Flags, TP, CP, the initializer's other arguments, and what getters tell rank 3 of 8.
CASES = [
    ({}, 2, 4, {}, {"context_parallel_group_for_send_recv_overlap": None}),
    (OVERLAP, 2, 4, {}, {"context_parallel_group_for_send_recv_overlap": ODD}),
    (
        OVERLAP,
        2,
        4,
        {"order": "cp-tp-dp-pp"},
        {"context_parallel_group_for_send_recv_overlap": [0, 1, 2, 3]},
    ),
    *(
        (
            flags,
            1,
            8,
            more,
            {
                "context_parallel_group_for_hybrid_ulysses": [2, 3],
                "context_parallel_group_for_hybrid_ring": ODD,
                "context_parallel_for_hybrid_ulysses_world_size": 2,
                "context_parallel_for_hybrid_ulysses_rank": 1,
                "context_parallel_for_hybrid_ring_world_size": 4,
                "context_parallel_for_hybrid_ring_rank": 1,
                "context_parallel_for_hybrid_ring_global_ranks": ODD,
                "ring_group_for_intra_window": [1, 3],
                "ring_group_for_intra_window_send_recv_overlap": None,
            },
        )
        for flags, more in (
            (HYBRID | {"cp_window_size": 2}, {}),
            (
                {"cp_comm_type": ["a2a+p2p"], "cp_window_size": 2},
                {"hierarchical_context_parallel_sizes": [2, 4]},
            ),
        )
    ),
    (
        {"cp_window_size": 2} | OVERLAP,
        1,
        8,
        {},
        {
            "ring_group_for_intra_window_send_recv_overlap": [2, 3],
            "ring_ranks_for_intra_window": [2, 3],
            "ring_ranks_for_inter_window_kv": ODD,
            "ring_ranks_for_inter_window_dkv": [0, 3, 4, 7],
        },
    ),
    (
        {"use_nd_matmul": True, "nd1_dim1_size": 4, "nd2_dim1_size": 2},
        8,
        1,
        {},
        {
            "tensor_model_parallel_group_for_nd1_dim1": [0, 1, 2, 3],
            "tensor_model_parallel_group_for_nd1_dim2": [3, 7],
            "tensor_model_parallel_group_for_nd2_dim1": [2, 3],
            "tensor_model_parallel_group_for_nd2_dim2": ODD,
            "tensor_model_parallel_world_size_for_nd2_dim2": 4,
            "tensor_model_parallel_group_for_nd1_dim1_rank": 3,
            "tensor_model_parallel_group_for_nd1_dim2_world_size": 2,
        },
    ),
    (
        {"tp_2d": True, "tp_x": 2, "tp_y": 2, "enable_overlap_ag_with_matmul": True} | OVERLAP,
        4,
        2,
        {},
        {
            "tp_x_ring_global_ranks": [2, 3],
            "tp_y_ring_global_ranks": [1, 3],
            "tp_x_sd_rcv_overlap_group": [2, 3],
            "tp_y_sd_rcv_overlap_group": [1, 3],
            "context_parallel_group_for_send_recv_overlap": None,
        },
    ),
]


def ask_getters():
    import torch.distributed as dist
    from megatron.core import parallel_state as mpu

    from mindspeed_ext import megatron_adaptor, parallel_state
    from mindspeed_ext.errors import ConfigError

    for flags, tp, cp, more, expected in CASES:
        megatron_adaptor.configure(**flags)
        with worlds.fake_world(8, rank=3):
            mpu.initialize_model_parallel(
                tp, context_parallel_size=cp, create_gloo_process_groups=False, **more
            )
            for name, wanted in expected.items():
                answer = getattr(parallel_state, f"get_{name}")()
                if isinstance(answer, dist.ProcessGroup):
                    answer = dist.get_process_group_ranks(answer)
                assert answer == wanted, (flags, name)
            union = parallel_state.TensorParallelYUnionCP()
            if flags.get("tp_2d"):
                assert (
                    union.global_ranks == dist.get_process_group_ranks(union.overlap_group) == ODD
                )
                assert (union.get_parallel_rank(), union.get_parallel_group_world_size()) == (1, 4)
                assert union.group is not union.overlap_group
            else:
                with pytest.raises(ConfigError, match="needs --tp-2d"):
                    union.get_parallel_rank()
            mpu.destroy_model_parallel()
            assert len(dist.distributed_c10d._world.pg_map) == 1


def test_getters_give_mindspeeds_ranks_and_the_groups_are_freed():
    run_ranks(ask_getters, 1)
