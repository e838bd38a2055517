from argparse import ArgumentParser, Namespace
from enum import Enum

import pytest

from mindspeed_ext import rules
from mindspeed_ext.features.fused_ops import (
    FewerSyncs,
    FlashAttention,
    FusedAdamW,
    FusedRMSNorm,
    FusedRope,
    FusedSwiGLU,
)


@pytest.mark.parametrize("megatron_has_it", [False, True])
def test_flash_flag_is_added_once(megatron_has_it):
    parser = ArgumentParser()
    if megatron_has_it:
        parser.add_argument("--use-flash-attn", action="store_true")
    FlashAttention().register_args(parser)
    assert parser.parse_args(["--use-flash-attn"]).use_flash_attn


@pytest.mark.parametrize(
    ("feature", "name", "right", "wrong"),
    [
        (FusedRMSNorm(), "normalization", "RMSNorm", "LayerNorm"),
        (FusedSwiGLU(), "swiglu", True, False),
        (FusedRope(), "position_embedding_type", "rope", "learned_absolute"),
    ],
)
def test_a_flag_with_nothing_to_do_is_refused(feature, name, right, wrong):
    parser = ArgumentParser()
    feature.register_args(parser)

    def broken(words, value):
        return rules.broken(vars(parser.parse_args(words, Namespace(**{name: value}))))

    assert broken([], wrong) == broken([feature.flag], right) == []
    assert f"{feature.flag} needs" in broken([feature.flag], wrong)[0]


@pytest.mark.parametrize(
    ("changes", "builds_mask"),
    [
        ({}, False),
        ({"window_size": (8, 0)}, False),
        ({"optimization_level": 0, "use_flash_attn": True}, False),
        ({"optimization_level": 0}, True),
        ({"window_size": (8, 2)}, True),
        ({"spec": ["my.module", "my_spec"]}, True),
    ],
)
def test_the_data_loader_builds_a_mask_only_when_it_matters(changes, builds_mask):
    args = Namespace(optimization_level=2, spec=None)
    vars(args).update(changes, create_attention_mask_in_dataloader=True)
    FlashAttention().prepare_args(args)
    assert args.create_attention_mask_in_dataloader is builds_mask


@pytest.mark.parametrize(
    ("backend", "level", "on"),
    [("auto", 0, False), ("auto", 2, True), ("flash", 0, True), ("unfused", 2, False)],
)
def test_an_explicit_attention_backend_wins_over_the_level(backend, level, on):
    choice = Enum("AttnBackend", [backend])[backend]
    args = Namespace(optimization_level=level, attention_backend=choice)
    assert FlashAttention().is_on(args) is on


@pytest.mark.parametrize("feature", [FusedAdamW(), FewerSyncs()])
def test_what_a_cuda_graph_cannot_follow_is_off_under_one(feature):
    assert feature.is_on(Namespace(optimization_level=2, cuda_graph_impl="none"))
    assert not feature.is_on(Namespace(optimization_level=2, cuda_graph_impl="local"))
