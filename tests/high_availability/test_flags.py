"""What the flag refuses, and the groups that it builds."""

from argparse import Namespace

import pytest

from mindspeed_ext.errors import ConfigError
from mindspeed_ext.features.high_availability import HighAvailability
from mindspeed_ext.patches import release, site
from mindspeed_ext.rules import facts
from tests.ranks import run_ranks

pytestmark = pytest.mark.lane
JOB = {
    "enable_high_availability": True,
    "optimizer_replica_num": None,
    "distributed_optimizer_no_replica": False,
    "num_distributed_optimizer_instances": 1,
    "use_distributed_optimizer": True,
    "use_precision_aware_optimizer": False,
    "optimizer_cpu_offload": False,
    "optimizer": "adam",
    "zero_stage": 0,
    "num_experts": None,
    "world_size": 4,
    "save": "run",
    "load": "./run/",
}


def prepared(**changes):
    site.check(values := JOB | changes, facts.layout_of(values))
    HighAvailability().prepare_args(args := Namespace(**values))
    return args.optimizer_replica_num, args.num_distributed_optimizer_instances


def test_replicas_are_optimizer_instances():
    assert prepared() == (2, 2)
    assert prepared(optimizer_replica_num=4) == (4, 4)
    assert prepared(num_distributed_optimizer_instances=4) == (4, 4)
    assert prepared(use_distributed_optimizer=False) == (2, 1)
    assert prepared(enable_high_availability=False) == (None, 1)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"world_size": 1}, "too few replicas: the DP x CP size is 1.* 2 ranks"),
        ({"tensor_model_parallel_size": 4}, "too few replicas.* 8 ranks"),
        ({"num_experts": 4, "expert_model_parallel_size": 4}, "expert DP size is 1"),
        ({"world_size": 3}, "3 is not divisible by --optimizer-replica-num 2"),
        ({"optimizer_replica_num": 1}, "at least 2 replicas"),
        ({"optimizer_replica_num": -2}, "at least 2 replicas"),
        ({"distributed_optimizer_no_replica": True}, "--distributed-optimizer-no-replica"),
        ({"optimizer_replica_num": 2, "num_distributed_optimizer_instances": 4}, "same thing"),
        ({"optimizer_replica_num": 2, "enable_high_availability": False}, "needs --enable-high"),
        ({"load": None}, "--save and --load"),
        ({"load": "elsewhere"}, "--save and --load"),
        ({"save": "msc://a", "load": "msc://a"}, "file system"),
        ({"finetune": True}, "--finetune"),
        ({"dist_train": True}, "--dist-train"),
        ({"async_save": True}, "--async-save"),
        ({"exit_signal_handler": True}, "--exit-signal-handler"),
        ({"optimizer": "muon"}, "--optimizer muon"),
        ({"use_precision_aware_optimizer": True}, "precision-aware"),
    ],
)
def test_what_it_cannot_serve_is_refused_by_name(changes, cause):
    with pytest.raises(ConfigError, match=cause):
        prepared(**changes)


def test_sharded_experts_need_a_release_that_replicates_them():
    experts = {"num_experts": 4, "expert_model_parallel_size": 2}
    if release.at_least("0.13"):
        assert prepared(**experts) == (2, 2)
    else:
        with pytest.raises(ConfigError, match="cannot replicate the experts"):
            prepared(**experts)


def ask_the_getters():
    import torch.distributed as dist
    from megatron.core import parallel_state as megatron

    from mindspeed_ext import megatron_adaptor, parallel_state

    with pytest.raises(ConfigError, match="`pretrain` only"):
        megatron_adaptor.configure(enable_high_availability=True)
    megatron.initialize_model_parallel(
        context_parallel_size=2, num_distributed_optimizer_instances=2
    )
    names = (name for name in dir(parallel_state) if name.startswith("ttp_get_"))
    answers = {name.removeprefix("ttp_get_"): getattr(parallel_state, name)() for name in names}
    return {
        name: dist.get_process_group_ranks(answer) if "group" in name else answer
        for name, answer in answers.items()
    }


def test_getters_name_the_consecutive_parts():
    for rank, answers in enumerate(run_ranks(ask_the_getters, 4)):
        part = [[0, 1], [2, 3]][rank // 2]
        groups = (
            f"dp_{axis}_replica_group{suffix}" for axis in ("cp", "ep") for suffix in ("", "_gloo")
        )
        assert answers == {
            **dict.fromkeys(groups, part),
            "dp_cp_ranks": [0, 1, 2, 3],
            "dp_ep_ranks": [0, 1, 2, 3],
            "dp_ranks": [rank % 2, rank % 2 + 2],
            "replica_dp_num": 2,
        }
