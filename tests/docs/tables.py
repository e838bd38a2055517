"""Write the pages of flags, patches and rules from the source: `make docs`."""

import os
import re
from argparse import SUPPRESS, ArgumentParser
from collections import defaultdict

from tests.npu_emulator.host import ROOT
from tests.npu_emulator.testing import call

NOTE = "`make docs` writes this page from the source."


def _table(header, rows):
    cells = ([" ".join(str(cell).split()).replace("|", r"\|") for cell in row] for row in rows)
    lines = [f"| {' | '.join(row)} |" for row in (header, *cells)]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]])


def _flag(action):
    value = "" if action.nargs == 0 else f" {action.metavar or action.dest.upper()}"
    if action.choices:
        value = " " + "|".join(map(str, action.choices))
    default = "" if action.nargs == 0 or action.default is None else f"`{action.default}`"
    names = ", ".join(f"`{name}{value}`" for name in action.option_strings)
    return names, default, action.help.replace("%%", "%")


def flags_page():
    from mindspeed_ext.manager.registry import BUILT_IN

    rows = []
    for feature in BUILT_IN:
        feature().register_args(parser := ArgumentParser(add_help=False))
        rows += [(*_flag(a), feature.name) for a in parser._actions if a.help != SUPPRESS]
    about = f"The flags that we add to Megatron's. {NOTE}"
    return f"# Flags\n\n{about}\n\n{_table(['Flag', 'Default', 'Meaning', 'Feature'], rows)}\n"


def registered():
    from mindspeed_ext.megatron_adaptor import patch_manager

    return [(p.feature, p.reason, p.since, p.until, p.target) for p in patch_manager.patches]


def _releases(since, until):
    bounds = [f"from {since}"] * bool(since) + [f"before {until}"] * bool(until)
    return ", ".join(bounds) or "all"


def patches_page(on_cpu, on_npu):
    features = defaultdict(lambda: defaultdict(list))
    for patch in dict.fromkeys([*on_cpu, *on_npu]):
        feature, reason, since, until, target = patch
        device = "CPU" if patch not in on_npu else "NPU" if patch not in on_cpu else "both"
        features[feature][reason, _releases(since, until), device].append(f"`{target}`")
    sections = [
        f"## {feature}\n\n"
        + _table(
            ["Targets", "Why", "Releases", "Device"],
            [(", ".join(targets), *key) for key, targets in rows.items()],
        )
        for feature, rows in features.items()
    ]
    about = (
        "These are the patches on a CPU and on an NPU, with torch 2.13. Those of an optional "
        "feature wait\nfor its flag or level. The others, such as the corrections to Megatron, "
        "act in every job.\n[`mindspeed-ext doctor`](troubleshooting.md#check-the-installation) "
        f"shows their states in your installation.\n{NOTE}"
    )
    return "\n\n".join(["# Patches", about, *sections]) + "\n"


#: How the page words a condition that is not simply a flag.
PHRASES = {
    "device!=cuda": "on an NPU or the CPU",
    "device=npu": "on an NPU",
    "lacks=transformer_engine": "without Transformer Engine on CUDA",
    "lacks=triton": "without triton on CUDA",
    "lacks=deep_ep": "without deep_ep on CUDA",
    "lacks=einops": "without einops",
    "lacks=nvidia_resiliency_ext": "without nvidia-resiliency-ext",
    "local_layers": "on Megatron's local layers",
    "te_layers": "on Transformer Engine's layers",
    "nvidia_adam": "with Transformer Engine or apex on CUDA",
    "nvidia_adam=False": "without Transformer Engine or apex on CUDA",
    "uses_2d": "with `--tp-2d`",
    "uses_nd_matmul": "with `--use-nd-matmul`",
    "other_axes": "with encoder pipelines, or with GTP, which shards weights beyond TP",
    "moves_experts": "where the rank order moves expert TP",
    "ep_inside_tp": "where the rank order puts EP inside expert TP",
    "ep_size=1": "at EP 1",
    "dp_cp_size=1": "a DP x CP size of 1",
    "has_checkpoints": "with `--save` or `--load`",
    "has_colocated": "where a sub-model `shares` another's ranks",
    "two_folders": "`--save` and `--load` that do not name one folder",
    "remote_folder": "in an object store",
    "layout": "a DP x CP size, or an expert DP size, that the number of replicas does not divide",
    "use_distributed_optimizer=False": "an optimizer without `--use-distributed-optimizer`",
}


def written(condition):
    return f"{condition.name}{condition.operator or ''}{'|'.join(condition.operands)}"


def _argument(condition):
    from mindspeed_ext.megatron_flags import spelling

    name = spelling(condition.name)
    if condition.operator is None or condition.operands == ("False",):
        return f"`{name}`"
    words = [word for word in condition.operands if not word.startswith("torch.")]
    if condition.operator == "=":
        return " or ".join(f"`{name} {word}`" for word in words)
    shown = (f"`{spelling(word[1:])}`" if word.startswith("$") else word for word in words)
    relation = {"!=": "other than", ">": "above", "<": "below"}[condition.operator]
    return f"`{name}` {relation} {' or '.join(shown)}"


def _circumstance(condition):
    absent = condition.negated or condition.operands == ("False",)
    usual = f"{'without' if absent else 'with'} {_argument(condition)}"
    return PHRASES.get(written(condition), usual)


def _sentence(text):
    """With its flags as code."""
    return (
        re.sub(
            r"--[\w-]+( (\d|local|cyclic|torch_dist)\b)?", r"`\g<0>`", text[0].upper() + text[1:]
        )
        + "."
    )


def compatibility_page():
    from mindspeed_ext.rules import book

    sections = []
    for topic in (*book.TOPICS, book.BESIDE):
        rows = [
            (
                ", ".join(PHRASES.get(written(each)) or _argument(each) for each in rule.refused),
                ", ".join(_circumstance(x) for x in rule.when if x not in rule.refused) or "always",
                _releases(rule.since, rule.until),
                _sentence(rule.reason),
            )
            for rule in topic.rules
        ]
        sections.append(
            f"## {topic.title}\n\n{_table(['Refused', 'When', 'Releases', 'Why'], rows)}"
        )
    about = (
        "These combinations are refused before training starts, and one error names every rule "
        "that a job breaks.\nTraining, `repatch`, a program's own `TransformerConfig`, "
        "`mindspeed-ext plan` and `mindspeed-ext verify` all\nask the same rules. `plan` does not "
        "know your device or release, so it only notes a rule that depends on them.\nA name "
        "without dashes is a field of a config or a parameter of `initialize_model_parallel`. "
        f"Sizes that\nmust divide each other are on each feature's page. {NOTE}"
    )
    return "\n\n".join(["# Compatibility", about, *sections]) + "\n"


def pages():
    from mindspeed_ext.local_ranks import run_ranks
    from tests.docs.tables import registered  # by its own name, also when this is __main__

    patches = patches_page(run_ranks(registered, 1)[0], call(registered))
    return {
        ROOT / "docs" / "compatibility.md": compatibility_page(),
        ROOT / "docs" / "flags.md": flags_page(),
        ROOT / "docs" / "patches.md": patches,
    }


if __name__ == "__main__":
    os.environ["MINDSPEED_EXT_DEVICE"] = "cpu"
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
