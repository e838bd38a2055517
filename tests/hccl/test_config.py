from argparse import Namespace
from pathlib import Path

import pytest

from mindspeed_ext.errors import ConfigError
from mindspeed_ext.hccl.config import HcclConfig
from mindspeed_ext.process_groups.layout import Layout

MODEL = {"seq_length": 8192, "micro_batch_size": 1, "hidden_size": 4096, "bf16": True}


def config(**flags):
    return HcclConfig.from_args(Namespace(**flags))


def test_flags_win_over_files_and_named_groups_over_adaptive_sizes(tmp_path):
    (tmp_path / "nccl.yaml").write_text("cp: {hccl_buffer_size: 5, qos_service_level: 1}")
    (tmp_path / "hccl.yaml").write_text(
        "default: {hccl_buffer_size: 9, hccl_op_expansion_mode: 1}\n"
        "cp: {hccl_buffer_size: 6}\n"
        "ep: {hccl_buffer_size: 7, hccl_op_expansion_mode: 2}"
    )
    flags = {
        "nccl_communicator_config_path": tmp_path / "nccl.yaml",
        "hccl_config": tmp_path / "hccl.yaml",
        "hccl_group_buffer": "exp:8",
        "hccl_op_mode": "default:0",
    }
    plain = config(**flags)
    assert plain.hccl("cp") == {
        "group_name": "cp",
        "hccl_buffer_size": 6,
        "hccl_op_expansion_mode": 0,
        "qos_service_level": 1,
    }
    assert plain.hccl("ep")["hccl_op_expansion_mode"] == 0
    adaptive = config(**flags, **MODEL, hccl_group_buffer_adaptive=True).sized_for(Layout(8, pp=2))
    for one, pp in ((plain, 9), (adaptive, 64)):
        assert [one.hccl(name)["hccl_buffer_size"] for name in ("pp", "cp", "ep")] == [pp, 6, 8]


@pytest.mark.parametrize("text", ["tp:64;pp:16", "tp:64,pp:16", " TP : 64MB ; pp:16; "])
def test_lists_take_either_separator(text):
    assert config(hccl_group_buffer=text).flags == {
        "tp": {"hccl_buffer_size": 64},
        "pp": {"hccl_buffer_size": 16},
    }


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"hccl_group_buffer": "tp=64"}, "--hccl-group-buffer 'tp=64': expected group:value"),
        ({"hccl_group_buffer": "tp:0"}, "'tp:0': hccl_buffer_size must be"),
        ({"hccl_group_buffer": "ep:1;exp:2"}, "duplicate group: ep"),
        ({"hccl_op_mode": "tpp:1"}, "--hccl-op-mode 'tpp:1': unknown group .* is 'tp'"),
        ({"hccl_op_mode": "tp:9"}, "from 0 to 6"),
        ({"hccl_ep_group_buffer_adaptive_factor": float("nan")}, "must be a finite number"),
    ],
)
def test_bad_flags_are_refused(flags, message):
    with pytest.raises(ConfigError, match=message):
        config(**flags)


def test_options_from_a_program_are_checked_and_split_by_library():
    given = config().with_options("tp", {"hccl_buffer_size": "8", "is_high_priority_stream": True})
    assert given.hccl("tp") == {"group_name": "tp", "hccl_buffer_size": 8}
    assert given.nccl("tp") == {"is_high_priority_stream": True}
    with pytest.raises(ConfigError, match="unknown key 'size'"):
        config().with_options("tp", {"size": 8})


def test_every_setting_without_effect_gets_a_note(tmp_path):
    (tmp_path / "empty.yaml").touch()
    assert config().notes({"tp"}, "cpu") == []
    assert config(hccl_group_buffer="tp:1").notes({"tp"}, "npu") == []
    assert config().with_options("tp", {"max_ctas": 4}).notes({"tp"}, "cuda") == []
    for flags, device, note in [
        ({"hccl_config": tmp_path / "empty.yaml"}, "npu", "empty.yaml holds no options"),
        ({"hccl_group_buffer": "tp:1"}, "cuda", "no effect on cuda"),
        ({"hccl_group_buffer": "cp_ring:1"}, "npu", "no group named cp_ring"),
        ({"hccl_ep_group_buffer_adaptive_factor": 2}, "npu", "no effect without"),
        ({"hccl_group_buffer": "default:4", "hccl_group_buffer_adaptive": True}, "npu", "replaces"),
    ]:
        (only,) = config(**flags).notes({"tp"}, device)
        assert note in only


def test_the_shipped_files_are_valid_and_commented():
    paths = sorted(Path(__file__).parents[2].glob("configs/hccl*.yaml"))
    assert len(paths) >= 2
    for path in paths:
        shipped = config(hccl_config=path)
        assert shipped.files and shipped.notes(Layout(1).families, "npu") == []
        assert path.read_text().startswith("#")
