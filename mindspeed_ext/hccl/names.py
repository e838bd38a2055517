"""The group names that files and flags may use."""

from mindspeed_ext.process_groups.layout import WORLD
from mindspeed_ext.utils.spelling import lookup

DEFAULT = "default"

#: What some release passes to `get_nccl_options`.
MEGATRON_GROUPS = (
    *("tp", "cp", "hcp", "dp", "pp", "dp_cp", "mp", "tp_cp", "tp_dp", "tp_dp_cp"),
    *("embd", "pos_embd", "ep", "ep_tp", "ep_dp", "tp_ep_mp", "tp_ep_pp"),
    *("intra_dp_cp", "inter_dp_cp", "intra_ep_dp", "inter_ep_dp", "intra_dist_opt_instance"),
    *("gtp_remat", "gtp_remat_dp", "gtp_remat_dp_cp"),
    *("expt_gtp_remat", "ep_gtp_remat_dp", "tp_ep_gtp_remat_pp"),
)
#: MindSpeed's further groups. Its launch scripts name them, used or not; we make all but the first.
MINDSPEED_GROUPS = (
    *("pp_new_stream", "cp2", "cp_ulysses", "cp_ring", "cp_ring_intra", "cp_ring_intra_overlap"),
    *("nd1_dim1", "nd1_dim2", "nd2_dim1", "nd2_dim2", "ag_x_sd_rcv_overlap", "ag_y_sd_rcv_overlap"),
    *("tp_y_cp", "tp_y_cp_overlap"),
)
#: From 0.19, Megatron makes these in every job. Without GTP, the first two have one rank, and the
#: third takes over the ranks and the work of another group, whose options it inherits.
LONE_GROUPS = ("gtp_remat", "expt_gtp_remat")
INHERITS = {"tp_ep_gtp_remat_pp": "tp_ep_pp"}
ALIASES = {
    "exp": "ep",
    "tp_exp": "tp_ep_mp",
    "mp_exp": "tp_ep_pp",
    "dp_modulo_exp": "ep_dp",
    "world": WORLD,
}
NAMES = (DEFAULT, WORLD, *MEGATRON_GROUPS, *MINDSPEED_GROUPS, *ALIASES)


def group_name(text: str) -> str:
    """Megatron's name for the group that `text` names."""
    name = lookup(text, NAMES, "group")
    return ALIASES.get(name, name)
