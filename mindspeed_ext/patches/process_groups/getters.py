"""MindSpeed's getters for the groups that Megatron lacks; `parallel_state` exports them.

Where the feature is off, those of overlap and window groups give None, and the others raise.
"""

from typing import Any

from mindspeed_ext.context_parallel.flags import HYBRID
from mindspeed_ext.patches.process_groups import extra, state
from mindspeed_ext.process_groups import groups


def _hybrid() -> groups.ContextGroups:
    return extra.context_groups(HYBRID)


def _ring() -> groups.ContextGroups:
    _, layout = state.require_layout("a getter of the ring")
    return _hybrid() if HYBRID in layout.context.kinds else extra.context_groups()


def _nd(name: str) -> groups.GroupInfo:
    needs = "--use-nd-matmul or --tp-2d" if name.startswith("nd1") else "--use-nd-matmul"
    return extra.comm(name, needs)


def get_context_parallel_group_for_send_recv_overlap() -> Any:
    _, layout = state.require_layout("get_context_parallel_group_for_send_recv_overlap")
    return extra.group("tp_y_cp_overlap" if layout.tensor.xy == (layout.tp, 1) else "cp2")


def get_context_parallel_group_for_hybrid_ulysses() -> Any:
    return _hybrid().ulysses.group


def get_context_parallel_for_hybrid_ulysses_world_size() -> int:
    return _hybrid().ulysses.size


def get_context_parallel_for_hybrid_ulysses_rank() -> int:
    return _hybrid().ulysses.index


def get_context_parallel_group_for_hybrid_ring() -> Any:
    return _hybrid().ring.group


def get_context_parallel_for_hybrid_ring_world_size() -> int:
    return _hybrid().ring.size


def get_context_parallel_for_hybrid_ring_rank() -> int:
    return _hybrid().ring.index


def get_context_parallel_for_hybrid_ring_global_ranks() -> list[int]:
    return list(_hybrid().ring.ranks)


def get_ring_group_for_intra_window() -> Any:
    return extra.group("cp_ring_intra")


def get_ring_group_for_intra_window_send_recv_overlap() -> Any:
    return extra.group("cp_ring_intra_overlap")


def get_ring_ranks_for_intra_window() -> list[int]:
    return list(_ring().window.ranks)


def get_ring_ranks_for_inter_window_kv() -> list[int]:
    return _ring().across_windows(0)


def get_ring_ranks_for_inter_window_dkv() -> list[int]:
    return _ring().across_windows(1)


def get_tensor_model_parallel_group_for_nd1_dim1() -> Any:
    return _nd("nd1_dim1").group


def get_tensor_model_parallel_world_size_for_nd1_dim1() -> int:
    return _nd("nd1_dim1").size


def get_tensor_model_parallel_group_for_nd1_dim1_rank() -> int:
    return _nd("nd1_dim1").index


def get_tensor_model_parallel_group_for_nd1_dim1_world_size() -> int:
    return _nd("nd1_dim1").size


def get_tensor_model_parallel_group_for_nd1_dim2() -> Any:
    return _nd("nd1_dim2").group


def get_tensor_model_parallel_world_size_for_nd1_dim2() -> int:
    return _nd("nd1_dim2").size


def get_tensor_model_parallel_group_for_nd1_dim2_rank() -> int:
    return _nd("nd1_dim2").index


def get_tensor_model_parallel_group_for_nd1_dim2_world_size() -> int:
    return _nd("nd1_dim2").size


def get_tensor_model_parallel_group_for_nd2_dim1() -> Any:
    return _nd("nd2_dim1").group


def get_tensor_model_parallel_world_size_for_nd2_dim1() -> int:
    return _nd("nd2_dim1").size


def get_tensor_model_parallel_group_for_nd2_dim2() -> Any:
    return _nd("nd2_dim2").group


def get_tensor_model_parallel_world_size_for_nd2_dim2() -> int:
    return _nd("nd2_dim2").size


def get_tp_x_ring_global_ranks() -> list[int]:
    return list(_nd("nd1_dim1").ranks)


def get_tp_x_sd_rcv_overlap_group() -> Any:
    return extra.group("ag_x_sd_rcv_overlap")


def get_tp_y_ring_global_ranks() -> list[int]:
    return list(_nd("nd1_dim2").ranks)


def get_tp_y_sd_rcv_overlap_group() -> Any:
    return extra.group("ag_y_sd_rcv_overlap")


class TensorParallelYUnionCP:
    """The ranks that share a sequence in attention under 2D TP. There is one instance."""

    _instance: "TensorParallelYUnionCP | None" = None

    def __new__(cls) -> "TensorParallelYUnionCP":
        cls._instance = cls._instance or super().__new__(cls)
        return cls._instance

    @property
    def _comm(self) -> groups.GroupInfo:
        return extra.comm("tp_y_cp", "--tp-2d", overlap_group="tp_y_cp_overlap")

    @property
    def group(self) -> Any:
        return self._comm.group

    @property
    def overlap_group(self) -> Any:
        return self._comm.overlap_group

    @property
    def global_ranks(self) -> list[int]:
        return list(self._comm.ranks)

    def get_parallel_rank(self) -> int:
        return self._comm.index

    def get_parallel_group_world_size(self) -> int:
        return self._comm.size
