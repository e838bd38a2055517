"""Beside an adaptor that does what MindSpeed's does to us: it takes flags, and overwrites patches.

MindSpeed itself is installed from source, so it is not part of the suite.
"""

import importlib
import sys
from argparse import ArgumentParser
from pathlib import Path

import pytest

from mindspeed_ext.errors import ConfigError
from mindspeed_ext.manager import mindspeed_flags
from tests.npu_emulator.testing import on_npu
from tests.ranks import run_ranks
from tests.test_megatron_adaptor import python

ADAPTOR = """
import torch

torch.cuda.get_device_capability = lambda device=None: (8, 0)  # Megatron 0.21 asks at import
calls = []

def repatch(args):
    from megatron.core import parallel_state
    calls.append(args)
    parallel_state.get_nccl_options = lambda pg_name, nccl_comm_cfgs: None
"""


@pytest.fixture
def installed(tmp_path):
    (tmp_path / "mindspeed").mkdir()
    (tmp_path / "mindspeed" / "megatron_adaptor.py").write_text(ADAPTOR)
    return str(tmp_path)


@pytest.mark.slow
@on_npu
def test_only_groups_and_their_options_go_on_top_and_survive_its_repatch(installed):
    sys.path.append(installed)
    theirs = importlib.import_module("mindspeed.megatron_adaptor")
    from mindspeed_ext import megatron_adaptor, settings

    # isort: split
    from megatron.core import parallel_state

    features = {patch.feature for patch in megatron_adaptor.patch_manager.patches}
    assert features == {"arguments", "mindspeed", "process-groups", "expert-groups", "hccl-options"}

    for repatch in (lambda flags: theirs.repatch(flags), megatron_adaptor.repatch):
        repatch({"hccl_group_buffer": "tp:9", "cp_window_size": 2, "swap_attention": True})
        assert theirs.calls.pop() == {"cp_window_size": 2, "swap_attention": True}
        assert parallel_state.get_nccl_options("tp", {}).hccl_config["hccl_buffer_size"] == 9
        assert settings.get().cp_window_size == 1
    for flags, message in [
        ({"zero_stage": 1}, "--zero-stage is ours alone"),
        ({"dist_train": True}, "'s --dist-train: it makes its own groups"),
        ({"expert_parallel_order": "ep-tp-dp-pp", "moe_fb_overlap": True}, "'s --moe-fb-overlap"),
        ({"hccl_group_buffer": "tp"}, "expected group:value"),
    ]:
        with pytest.raises(ConfigError, match=message):
            theirs.repatch(flags)
    assert not theirs.calls

    parser = ArgumentParser()
    parser.add_argument("--hccl-group-buffer", default="theirs")
    megatron_adaptor._runner.complete_parser(parser)
    args = parser.parse_args(["--hccl-config", "file"])
    assert (args.hccl_config, args.hccl_group_buffer) == ("file", "theirs")


def import_late(installed):
    sys.path.append(installed)
    with pytest.raises(ConfigError, match="is imported after mindspeed_ext"):
        importlib.import_module("mindspeed.megatron_adaptor")


def test_its_adaptor_after_ours_is_refused(installed):
    run_ranks(import_late, 1, installed)


@pytest.mark.slow
def test_another_device_is_refused(installed):
    code = "import mindspeed.megatron_adaptor, mindspeed_ext.megatron_adaptor"
    assert "the device must be npu, not cpu" in python("-c", code, path=installed).stderr


def registered_flags():
    from mindspeed_ext.megatron_adaptor import _runner

    return {flag for action in _runner.parser._actions for flag in action.option_strings}


def test_the_page_lists_exactly_those_of_its_flags_that_are_registered():
    page = (Path(__file__).parents[2] / "docs" / "from-mindspeed.md").read_text()
    table = page.split("## Flags that we take")[1].split("\n## ")[0]
    cells = [line.split("|")[1] for line in table.splitlines() if line.startswith("| `")]
    listed = {word.strip("`,") for cell in cells for word in cell.split()}
    (registered,) = run_ranks(registered_flags, 1)
    assert registered & mindspeed_flags.FLAGS <= listed <= registered
