"""Options as the groups get them: read back from real ProcessGroupHCCL groups, and NCCL's."""

import contextlib
import io
from pathlib import Path

import pytest

from mindspeed_ext.errors import ConfigError
from mindspeed_ext.hccl import keys
from tests.npu_emulator.testing import call
from tests.patches.process_groups import worlds
from tests.ranks import run_ranks

FILE = """
default: {qos_service_level: 3, hccl_buffer_size: 16}
default_group: {hccl_buffer_size: 2}
tp: {hccl_buffer_size: 64MB, hccl_op_expansion_mode: 1, max_ctas: 8}
exp: {group_name: all_to_all, qos_traffic_class: "132", hccl_job_id: 4294967296}
pp: {min_ctas: 2, max_ctas: 4, net_name: socket}
"""
SIZES = {
    "tensor_model_parallel_size": 2,
    "pipeline_model_parallel_size": 2,
    "expert_model_parallel_size": 2,
    "create_gloo_process_groups": False,
}


@pytest.fixture
def path(tmp_path):
    (tmp_path / "groups.yaml").write_text(FILE)
    return str(tmp_path / "groups.yaml")


def on_npu(*runs):
    """For each (flags, initializer arguments): every group's `hccl_config`, the world group's
    straight after it is made, and the log.
    """
    from mindspeed_ext import megatron_adaptor  # isort: split

    import torch
    import torch.distributed as dist
    from megatron.core import parallel_state

    def read_back(group):
        return group._get_backend(torch.device("npu")).options.hccl_config

    results = []
    for flags, arguments in runs:
        megatron_adaptor.configure(**flags)
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=16)
        world = read_back(dist.group.WORLD)
        with worlds.new_groups() as calls, contextlib.redirect_stdout(io.StringIO()) as log:
            parallel_state.initialize_model_parallel(**SIZES, **arguments)
        mine = [call["group"] for call in calls if 0 in call["ranks"]]
        expected = {"group_name", "hccl_buffer_size"} if flags else {"group_name"}
        assert all(expected <= read_back(group).keys() for group in mine)
        configs = {name: read_back(group) for name, group in worlds.groups_by_name().items()}
        results.append((configs, world, log.getvalue()))
        parallel_state.destroy_model_parallel()
        dist.destroy_process_group()
    return results


@pytest.mark.lane
def test_real_hccl_groups_get_their_options_and_labels(path):
    flags = {"hccl_config": path, "hccl_group_buffer": "dp_modulo_exp:8", "hccl_op_mode": "tp:3"}
    megatrons_path = {}, {"nccl_communicator_config_path": path}
    model = {"seq_length": 4096, "micro_batch_size": 1, "hidden_size": 4096, "bf16": True}
    adaptive = model | {"hccl_group_buffer_adaptive": True, "sequence_parallel": True}
    runs = call(on_npu, (flags, {}), megatrons_path, ({}, {}), (adaptive, {}))

    configs, world, log = runs[0]
    default = {"qos_service_level": 3, "hccl_buffer_size": 16}
    own = {
        "default_group": {"hccl_buffer_size": 2},
        "tp": {"hccl_buffer_size": 64, "hccl_op_expansion_mode": 3},
        "ep": {"group_name": "all_to_all", "qos_traffic_class": 132, "hccl_job_id": 2**32},
        "ep_dp": {"hccl_buffer_size": 8},
    }
    assert len(configs) >= 17 and world == configs["default_group"]
    assert configs == {
        name: {"group_name": name, **default, **own.get(name, {})} for name in configs
    }
    assert log.count("NCCL-only keys have no effect on npu: max_ctas, min_ctas, net_name.") == 1

    configs, world, log = runs[1]
    assert configs["tp"]["hccl_op_expansion_mode"] == 1
    assert world == {"group_name": "default_group"}
    assert configs["default_group"]["hccl_buffer_size"] == 2
    assert "after init_process_group" in log and "NCCL-only" not in log

    configs, _, _ = runs[2]
    assert configs == {name: {"group_name": name} for name in configs}

    configs, world, _ = runs[3]
    sizes = {name: config["hccl_buffer_size"] for name, config in configs.items()}
    assert (sizes["tp"], sizes["pp"], sizes["dp_cp"], sizes["mp"]) == (32, 16, 200, 1)
    assert world["hccl_buffer_size"] == 1
    # tp and ep_tp have the same ranks. Groups that shared a communicator would share its label.
    assert all(config.keys() == {"group_name", "hccl_buffer_size"} for config in configs.values())
    assert [config["group_name"] for config in configs.values()] == list(configs)


def keys_refused(folder):
    import torch_npu

    from mindspeed_ext.hccl import config_file

    refused = set()
    for key, kind in keys.HCCL_KEYS.items():
        path = Path(folder, "key.yaml")
        path.write_text(f"tp:\n  {key}: {getattr(kind, 'high', 'text')}")
        try:
            options = torch_npu._C._distributed_c10d.ProcessGroupHCCL.Options()
            options.hccl_config = wanted = config_file.read(str(path))["tp"]
            assert options.hccl_config == wanted
        except ConfigError as error:
            assert "key.yaml:2: the installed torch_npu" in str(error)
            refused.add(key)
    return torch_npu.__version__, refused


@pytest.mark.lane
def test_keys_that_the_installed_torch_npu_lacks_are_refused_even_on_the_cpu(tmp_path):
    version, refused = call(keys_refused, tmp_path)
    newer = {"hccl_sdma_qos", "hccl_exec_timeout", "hccl_algo", "hccl_buffer_name"}
    newer |= {"hccl_retry_enable", "hccl_retry_params", "hccl_sym_win_max_mem_size_per_rank"}
    assert refused == {"2.7.1": newer, "2.13.0": set()}[version]


def as_on_cuda(path):
    """The NCCL options that Megatron alone, and then with us, passes to `new_group`."""
    import torch.distributed as dist
    from megatron.core import parallel_state

    from mindspeed_ext import device

    if not dist.is_nccl_available():
        return None

    def passed(initialize):
        with worlds.fake_world(8), worlds.new_groups() as calls:
            initialize(**SIZES, nccl_communicator_config_path=path)
        objects = [id(c["pg_options"]) for c in calls if c["pg_options"]]
        assert len(set(objects)) == len(objects)
        given = {c["group_desc"]: c["pg_options"].config for c in calls if c["pg_options"]}
        return {desc: (c.min_ctas, c.max_ctas, c.cga_cluster_size) for desc, c in given.items()}

    from mindspeed_ext.megatron_adaptor import patch_manager

    device.current = lambda: device.Device("cuda", "nccl")
    ours = passed(parallel_state.initialize_model_parallel)
    with patch_manager.feature("hccl-options"):
        pass  # takes the feature's patches away
    patch_manager.apply_patches()
    stock = passed(worlds.stock_initializer())
    return stock, ours


@pytest.mark.lane
def test_an_nccl_file_means_on_cuda_what_it_means_to_megatron(tmp_path):
    path = tmp_path / "nccl.yaml"
    path.write_text("dp: {min_ctas: 2, max_ctas: 8}\ntp: {cga_cluster_size: 2, net_name: IB}\n")
    (result,) = run_ranks(as_on_cuda, 1, str(path))
    if result is None:
        pytest.skip("this torch is built without NCCL")
    stock, ours = result
    assert ours == stock and ours["DATA_PARALLEL_GROUP"][:2] == (2, 8) and len(ours) == 2
