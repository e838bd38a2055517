"""The feature in docs/features.md, as printed there."""

import re
from pathlib import Path

import pytest

from mindspeed_ext.errors import ConfigError
from tests.ranks import run_ranks

PAGE = (Path(__file__).parents[2] / "docs" / "features.md").read_text()


def block(language):
    return re.search(f"```{language}\n(.*?)```", PAGE, re.DOTALL)[1]


def use_feature(folder):
    import sys

    import torch

    from mindspeed_ext import megatron_adaptor
    from mindspeed_ext.manager.registry import load_features
    from mindspeed_ext.manager.runner import FeatureRunner
    from mindspeed_ext.parity import Job
    from mindspeed_ext.parity.trainer import Trainer

    mlp = Trainer(Job()).chunks[0].decoder.layers[0].mlp
    x = torch.randn(4, 1, 32)
    plain, _ = mlp(x)
    sys.path.append(folder)
    runner = FeatureRunner(load_features(), megatron_adaptor.patch_manager)  # as the import does
    runner.repatch({"mlp_scale": 2})
    assert torch.equal(mlp(x)[0], 2 * plain)
    with pytest.raises(ConfigError, match="it must be positive"):
        runner.repatch({"mlp_scale": -1})
    runner.repatch({})
    assert torch.equal(mlp(x)[0], plain)


@pytest.mark.lane
def test_the_example_feature_scales_a_real_mlp(tmp_path):
    (tmp_path / "my_package.py").write_text(block("python"))
    group, entry = re.fullmatch(r'\[project.entry-points."(.*)"\]\n(.*)\n', block("toml")).groups()
    metadata = tmp_path / "my_package-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: my_package\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(f"[{group}]\n" + entry.replace('"', ""))
    run_ranks(use_feature, 1, str(tmp_path))
