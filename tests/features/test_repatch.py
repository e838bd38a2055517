"""Settings from a mapping."""

import json
import os
import pickle
import re
import sys
import warnings
from argparse import Namespace
from collections import Counter
from pathlib import Path
from types import FunctionType, MappingProxyType, ModuleType

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mindspeed_ext import settings as current
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.parity import Job
from mindspeed_ext.patches import release
from tests.ranks import run_ranks
from tests.training import launch

CONFIGS = Path(__file__).parents[2] / "configs"
#: Flags that are valid only together, and keys that are not ours.
BUNDLES = [
    {"dist_train": True, "dist_train_config": str(CONFIGS / "dist-train.yaml")},
    {"hccl_config": CONFIGS / "hccl.yaml", "hccl_group_buffer": "tp:64", "hccl_op_mode": "pp:3"},
    {"hccl_group_buffer_adaptive": True, "seq_length": 8, "micro_batch_size": 1, "hidden_size": 8},
    {"expert_parallel_order": "ep-tp-dp-pp"},
    {"context_parallel_algo": "hybrid_cp_algo", "ulysses_degree_in_cp": 2},
    {"tp_2d": True, "tp_x": 2, "tp_y": 2, "enable_overlap_ag_with_matmul": True},
    {"use_nd_matmul": True, "nd1_dim1_size": 2},
    {"use_distributed_optimizer": True},
    {"qk_l2_norm": True, "attention_backend": "local", "rollout": {"n": 4}},
    {"swap_attention": True},
]


def mappings():
    """Bundles, and any flag that a feature has registered."""
    from mindspeed_ext.megatron_adaptor import _runner

    single = [
        {action.dest: value}
        for action in _runner.parser._actions
        for value in action.choices or ([not action.default] if action.nargs == 0 else [2])
    ]
    parts = st.lists(st.sampled_from(BUNDLES) | st.sampled_from(single), max_size=3)
    mixed = parts.map(lambda dicts: {key: value for d in dicts for key, value in d.items()})
    return BUNDLES + single, mixed


def state():
    """The settings, what is patched with what, and all that our modules and features hold."""
    from mindspeed_ext.megatron_adaptor import _runner, patch_manager

    found = {"settings": sorted(vars(current.get()).items()), "environment": dict(os.environ)}
    for target, slot in patch_manager._slots.items():
        found[target] = [(p.feature, p.reason, patch_manager.state(p)) for p in slot.patches]
    found["waiting"] = [(patch.feature, patch.target) for patch in patch_manager.patches]
    holders = {n: m for n, m in sys.modules.items() if n.startswith("mindspeed_ext.")}
    for name, holder in (holders | {f.name: f for f in _runner.features}).items():
        for key, value in vars(holder).items():
            if not key.startswith("__") and not isinstance(value, FunctionType | ModuleType | type):
                found[f"{name}.{key}"] = value
    del found["mindspeed_ext.settings._current"]
    return {key: re.sub("0x[0-9a-f]+", "", repr(value)) for key, value in found.items()}


def in_fork(fn, *args):
    read, write = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            with open(write, "wb") as pipe:
                pickle.dump(fn(*args), pipe)
        except BaseException:
            sys.excepthook(*sys.exc_info())
        os._exit(0)
    os.close(write)
    with open(read, "rb") as pipe:
        result = pipe.read()
    os.waitpid(pid, 0)
    return pickle.loads(result)


def state_after(*steps):
    """Also which steps were taken. One that is refused must change nothing."""
    from mindspeed_ext.megatron_adaptor import repatch

    taken = []
    for mapping in steps:
        before = state()
        try:
            repatch(mapping)
            taken.append(True)
        except ConfigError:
            assert not differences(before, state())
            taken.append(False)
    return state(), taken


def differences(one, other):
    """A module that only one side has imported holds no setting."""
    shared = {key for key in one.keys() | other.keys() if not key.startswith("mindspeed_ext.")}
    shared |= one.keys() & other.keys()
    return {key: (one.get(key), other.get(key)) for key in shared if one.get(key) != other.get(key)}


def check_round_trips():
    import mindspeed_ext.dist_train.config_file  # noqa: F401

    singles, mixed = mappings()
    seen = Counter()

    def round_trip(a, *others):
        fresh, (valid,) = in_fork(state_after, a)
        a = a if valid else {}
        travelled, taken = in_fork(state_after, a, *others, a)
        assert not differences(fresh, travelled)
        seen.update(taken[1:-1])

    round_trip({}, *singles)
    seeded = settings(max_examples=25, derandomize=True, deadline=None, database=None)
    seeded(given(mixed, mixed)(lambda a, b: round_trip(a, b)))()
    assert seen[True] > 20 and seen[False] > 3


def test_going_from_a_to_b_to_a_equals_a_fresh_process_and_a_refusal_changes_nothing():
    run_ranks(check_round_trips, 1)


def train_under(*all_flags):
    from megatron.core import parallel_state

    from mindspeed_ext.parity.trainer import train

    for flags in all_flags:
        layout = {"tensor_model_parallel_size": 2, "sequence_parallel": True}
        (step,) = train(Job(2, {"num_moe_experts": 2}, layout=layout, flags=flags, steps=1))
        parallel_state.destroy_model_parallel()
    return step.losses, [piece.data.tolist() for piece in step.weights]


@pytest.mark.slow
def test_training_under_other_settings_leaves_no_trace():
    a = {"optimization_level": 0, "use_fused_swiglu": True}
    b = {"expert_parallel_order": "ep-dp-tp-pp", "hccl_group_buffer": "tp:8"}
    fresh = run_ranks(train_under, 2, a)
    assert run_ranks(train_under, 2, a, b, a) == fresh != run_ranks(train_under, 2, b)


def check_values():
    from mindspeed_ext.megatron_adaptor import repatch

    sys.argv = ["default_worker.py", "--node-ip-address=x", "--optimization-level", "7", "-h"]
    given = {"optimization_level": "1", "use-flash-attn": 1, "tp_x": None, 3: 4, "lr": [0.1]}
    repatch(MappingProxyType(given | {"swap_attention": False, "moe_zero_memory": "disable"}))
    now = current.get()
    assert (now.optimization_level, now.use_flash_attn, now.tp_x, now.lr) == (1, True, 1, [0.1])
    for mapping, message in [
        ({"optimization_level": True}, "--optimization-level is True, not 0, 1 or 2"),
        ({"use_flash_attn": "no"}, "--use-flash-attn is 'no', not True or False"),
        ({"tp_x": 1.5}, "--tp-x is 1.5, not an integer"),
        ({"hccl_config": {"tp": 1}}, "--hccl-config is {'tp': 1}, not text"),
        ({"hccl_config": "absent.yaml"}, "absent.yaml"),
        ({"moe_zero_memory": "level0", "smart_swap": 1}, "'s --moe-zero-memory, --smart-swap"),
        ({"optimizer_replica_num": 4}, "needs --enable-high-availability"),
        (BUNDLES[2] | {"seq_length": "8"}, "--seq-length cannot be '8'"),
        ({"dist_ckpt_optim_dp_reshardable": True, "ckpt_format": "torch"}, "-dp-reshardable"),
        (Namespace(), "repatch takes a mapping"),
    ]:
        with pytest.raises(ConfigError, match=message):
            repatch(mapping)
        assert current.get() is now
    sys.argv = []
    repatch({"variable_seq_lengths": True, "master_port": 1})  # Megatron's, and a launcher's
    repatch({"swap_attention": "False", "pre_tockens": "65536"})
    repatch({"use_fused_swiglu": True, "swiglu": None})
    with pytest.warns(UserWarning, match="did you mean hccl_config"):
        repatch({"hccl_configs": "x"})


@pytest.mark.lane
def test_values_are_checked_and_other_keys_are_tolerated():
    run_ranks(check_values, 1)


def check_late_flags(folder):
    from megatron.core import parallel_state

    from mindspeed_ext.megatron_adaptor import repatch

    repatch({"hccl_group_buffer": "tp:4"})
    parallel_state.initialize_model_parallel()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "mindspeed_ext")
        repatch({})  # as verl's critic, between two engines that have the flag
        repatch({"hccl_group_buffer": "tp:4", "optimization_level": 1})
    with pytest.warns(UserWarning, match="do not follow --context-parallel-algo until"):
        repatch({"hccl_group_buffer": "tp:4", "context_parallel_algo": "ulysses_cp_algo"})
    parallel_state.destroy_model_parallel()

    models = [{"name": name, "model_index": i, "world_size": 1} for i, name in enumerate("ab")]
    (path := folder / f"{os.getpid()}.json").write_text(
        json.dumps({"dist_config": {"model_config": models}})
    )
    repatch({"dist_train": True, "dist_train_config": path})
    parallel_state.initialize_model_parallel()
    with pytest.raises(ConfigError, match="--dist-train cannot be turned off"):
        repatch({})
    parallel_state.destroy_model_parallel()
    repatch({})


def test_flags_that_come_after_the_groups_are_not_passed_over_in_silence(tmp_path):
    run_ranks(check_late_flags, 2, tmp_path)


def check_optimizer_format():
    from mindspeed_ext.megatron_adaptor import repatch
    from mindspeed_ext.parity.trainer import Trainer

    trainer = Trainer(Job(1, ddp={"use_distributed_optimizer": True}))
    (optimizer,) = trainer.optimizer.chained_optimizers
    trainer.step(0)
    repatch({"dist_ckpt_optim_dp_reshardable": True})
    saved = optimizer.sharded_state_dict(trainer.chunks[0].sharded_state_dict())
    assert saved["param_state_sharding_type"] == "dp_reshardable"


@pytest.mark.skipif(not release.at_least("0.16"), reason="it lacks the format")
def test_the_optimizers_format_follows_a_mapping():
    run_ranks(check_optimizer_format, 1)


def check_failed_patch():
    from mindspeed_ext.features import Feature
    from mindspeed_ext.megatron_adaptor import _runner, repatch
    from mindspeed_ext.patching import PatchError

    class Broken(Feature):
        name = "broken"

        def register_patches(self, patch_manager, args):
            if args.optimization_level == 0:
                patch_manager.register_patch("shlex.quote", print, mode="wrap")
                patch_manager.register_patch("shlex.absent", print, mode="wrap")

    _runner.features.append(Broken())
    before = state()
    with pytest.raises(PatchError, match=r"shlex\.absent"):
        repatch({"optimization_level": 0})
    assert state() == before


def test_a_patch_that_fails_changes_nothing():
    run_ranks(check_failed_patch, 1)


def parse(*flags, provider=None):
    from megatron.training.arguments import parse_args

    sys.argv = ["pretrain_gpt.py", *launch.BASE.split(), "--mock-data", *flags]
    return parse_args(provider, ignore_unknown_args=True)


def check_command_line():
    from megatron.training.arguments import validate_args

    from mindspeed_ext.megatron_adaptor import repatch

    with pytest.raises(ConfigError, match="not implement MindSpeed's --smart-swap, --coc-mode"):
        parse("--smart-swap", "--coc-mode=2", "--nobodys")
    own = parse("--smart-swap", provider=lambda p: p.add_argument("--smart-swap", nargs="?") and p)
    assert "smart_swap" in own

    repatch({"hccl_group_buffer": "tp:4", "hccl_op_mode": "tp:3"})
    with pytest.warns(UserWarning, match=r"replaces the earlier --hccl-op-mode\."):
        args = validate_args(parse("--hccl-group-buffer", "tp:4"))
    with pytest.raises(ConfigError, match="repatch cannot change --zero-stage"):
        repatch({"zero_stage": 1})
    before = dict(vars(args))
    repatch({"optimization_level": 0, "num_layers": 99})
    assert current.get() is args
    assert vars(args) == before | {"optimization_level": 0}
    repatch({})
    assert vars(args) == before


@launch.needs_script
@pytest.mark.lane
def test_the_command_line_refuses_mindspeeds_other_flags_and_lies_under_a_mapping():
    run_ranks(check_command_line, 1)
