"""The rulebook's names, and our copy of Megatron's flags, against the installed Megatron."""

import inspect
from argparse import ArgumentParser
from dataclasses import fields

import pytest
from packaging.version import Version

from mindspeed_ext import megatron_flags, rules
from mindspeed_ext.hccl.job import JobShape
from mindspeed_ext.megatron_flags import CHOICES, DEFAULTS, TYPES, spelling
from mindspeed_ext.patches import release
from mindspeed_ext.plan import plan_args
from mindspeed_ext.rules import book, facts
from tests.ranks import run_ranks

pytestmark = pytest.mark.lane
needs_parser = pytest.mark.skipif(not release.has_training(), reason="needs megatron.training")

#: The first and the last tested release that have these names. All others must be in every one.
SPANS = {
    ("0.12", "0.12"): """
        encoder_pipeline_model_parallel_size pipeline_model_parallel_split_rank use_custom_fsdp
    """,
    ("0.12", "0.16"): """
        use_legacy_models
    """,
    ("0.16", "0.19"): """
        create_all_gather_group hybrid_context_parallel
    """,
    ("0.16", None): """
        activation_func_clamp_value attention_output_gate batch_invariant_mode
        cpu_offloading_num_layers cuda_graph_impl delay_wgrad_compute
        dist_ckpt_optim_fully_reshardable experimental_attention_variant
        fine_grained_activation_offloading fp4 full_validation fused_single_qkv_rope
        glu_linear_offset inprocess_restart log_energy log_max_attention_logit
        moe_apply_probs_on_input moe_shared_expert_gate multiple_validation_sets nccl_ub
        no_rope_freq outer_dp_sharding_strategy overlap_moe_expert_parallel_comm padded_vocab_size
        perform_rl_step pipeline_model_parallel_layout qk_clip quick_geglu save_retain_interval sft
        softmax_type symmetric_ar_type te_precision_config_file use_megatron_fsdp use_sharp
        window_attn_skip_freq window_size
    """,
    ("0.19", None): """
        async_strategy dataloader_inter_document_masking eval_micro_batch_size
        expert_tensor_parallel_num_weight_shards freeze_all_layers gpu_sniff_test_interval
        local_world_size moe_paged_stash optimizer_cuda_graph override_ckpt_iteration rank_offset
        tensor_parallel_num_weight_shards
    """,
    ("0.21", None): """
        attention_cp_layout attn_logit_softcapping dsa_indexer_clip_grad dynamic_context_parallel
        enable_mhc_connections expert_data_parallel_sharding_strategy
        expert_num_distributed_optimizer_instances freeze_base_model_for_mtp megatron_fsdp_version
        sequence_packing_scheduler use_varlen_dataset
    """,
}
#: Megatron reads it, and leaves it to scripts to declare.
OF_SCRIPTS = "dataloader_save"
FACTS = {*facts.derive({}, facts.Site(), None), "has_colocated"}
WITHOUT_FLAG = {name for name in rules.names() if spelling(name) == name}


def is_due(name):
    now = Version(Version(release.version()).base_version.rpartition(".")[0])
    for (first, last), names in SPANS.items():
        if name in names.split():
            return Version(first) <= now and (last is None or now <= Version(last))
    return name != OF_SCRIPTS


def flag_faults():
    from megatron.training import checkpointing
    from megatron.training.arguments import add_megatron_arguments

    from mindspeed_ext.dist_train.flags import add_mm_model

    add_mm_model(parser := add_megatron_arguments(ArgumentParser()))  # ours are among them
    real, defaults = parser._option_string_actions, vars(parser.parse_args([]))
    megatron_flags.add_flags(copy := ArgumentParser(add_help=False), TYPES)
    of_features = [a for a in plan_args._parser()._actions if a.dest in rules.names() - set(TYPES)]
    faults = []
    for ours in (*copy._actions, *of_features):
        name, flag = ours.dest, ours.option_strings[0]
        if flag not in real:
            faults += [f"{flag} is gone"] if is_due(name) else []
            continue
        theirs, default = real[flag], defaults[real[flag].dest]
        their_type = theirs.type if theirs.type in (int, float) else str
        checks = {
            "name": theirs.dest == name or name not in rules.names(),
            "switch": (theirs.nargs == 0) == (ours.nargs == 0),
            "list": theirs.nargs in (None, 0) or ours.nargs in ("*", "+"),
            "type": their_type == (ours.type or str),
            "choices": name not in CHOICES or set(theirs.choices) <= set(CHOICES[name]),
            "default": default == DEFAULTS.get(name, default),
            "off by default": ours.nargs != 0 or name in DEFAULTS or default != theirs.const,
        }
        faults += [f"{flag}: {what}" for what, agrees in checks.items() if not agrees]
    if OF_SCRIPTS not in inspect.getsource(checkpointing):
        faults.append(f"{OF_SCRIPTS} is gone")
    # No rule may be broken by a default.
    return faults + rules.broken(defaults, facts.Site(release.version(), "npu", frozenset()))


@needs_parser
def test_our_copy_of_the_flags_agrees_with_the_parser():
    assert run_ranks(flag_faults, 1) == [[]]


def names_in_code():
    from megatron.core import parallel_state
    from megatron.core.optimizer import OptimizerConfig
    from megatron.core.transformer import TransformerConfig

    initializer = inspect.signature(parallel_state.initialize_model_parallel).parameters
    return {
        *initializer,
        *(f.name for c in (TransformerConfig, OptimizerConfig) for f in fields(c)),
    }


def test_names_without_a_flag_are_fields_or_parameters():
    (found,) = run_ranks(names_in_code, 1)
    assert WITHOUT_FLAG and [name for name in WITHOUT_FLAG - found if is_due(name)] == []


def test_plan_reads_every_argument_that_a_rule_names():
    args, _ = plan_args.parse(["--world-size", "1"])
    assert rules.names() - FACTS - WITHOUT_FLAG - set(vars(args)) == set()
    assert {field.name: field.type for field in fields(JobShape)}.items() <= TYPES.items()


def test_the_rules_for_mindspeed_name_its_flags():
    from mindspeed_ext.manager.mindspeed_flags import FLAGS

    refused = {spelling(each.name) for rule in book.BESIDE.rules for each in rule.refused}
    assert refused - FLAGS <= {"--dist-train", "--tp-2d"}  # we have these too
