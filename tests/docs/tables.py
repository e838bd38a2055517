"""Write docs/flags.md and docs/patches.md from the features and their patches: `make docs`."""

import os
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
            ["Why", "Releases", "Device", "Targets"],
            [(*key, ", ".join(targets)) for key, targets in rows.items()],
        )
        for feature, rows in features.items()
    ]
    about = (
        "What each feature patches on a CPU and on an NPU, with torch 2.13. A patch does nothing "
        "while its\nfeature is off. [`mindspeed-ext doctor`](doctor.md) shows the patches' states "
        f"in your installation.\n{NOTE}"
    )
    return "\n\n".join(["# Patches", about, *sections]) + "\n"


def pages():
    from mindspeed_ext.local_ranks import run_ranks
    from tests.docs.tables import registered  # by its own name, also when this is __main__

    patches = patches_page(run_ranks(registered, 1)[0], call(registered))
    return {ROOT / "docs" / "flags.md": flags_page(), ROOT / "docs" / "patches.md": patches}


if __name__ == "__main__":
    os.environ["MINDSPEED_EXT_DEVICE"] = "cpu"
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
