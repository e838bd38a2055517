"""`mindspeed-ext doctor`: does this installation fit together?"""

import argparse
import os
import textwrap
from collections import Counter

from mindspeed_ext import device
from mindspeed_ext.doctor import environment, probe
from mindspeed_ext.doctor.findings import Finding


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="mindspeed-ext doctor",
        description="Check the device, the versions, the environment and every patch. "
        "Exits with 1 if there is a problem.",
    )
    parser.add_argument(
        "--self-test",
        action="store_true",
        help="also check each fused operator and each collective on the device",
    )
    report = _examine(parser.parse_args(argv).self_test)
    for title, findings in report.items():
        _show(title, findings)
    every = [finding for findings in report.values() for finding in findings]
    levels = Counter(finding.level for finding in every)
    problems = [finding for finding in every if finding.level == "problem"]
    _show(f"Problems: {levels['problem']}, warnings: {levels['warning']}", problems)
    return 1 if problems else 0


def _examine(self_test: bool) -> probe.Report:
    probed = probe.run(self_test)
    first = probed["Device"][0]
    name = first.subject if first.level == "ok" else _intended_device()
    if first.level != "ok" and name != "cpu":
        on_cpu = probe.run(self_test=False, **{device.VARIABLE: "cpu"})
        probed["Patches (as they would be on the CPU)"] = on_cpu.get("Patches", [])
    return {
        "Device": probed["Device"],
        "Versions": list(environment.versions(name)),
        "Environment": list(environment.variables(name)),
    } | probed


def _intended_device() -> str:
    """The device that failed. Unless one is named, only the NPU is chosen without working."""
    named = os.environ.get(device.VARIABLE, "").strip().lower()
    return named or ("npu" if environment.has_torch_npu() else "cpu")


def _show(title: str, findings: list[Finding]) -> None:
    print(title)
    width = min(max((len(finding.subject) for finding in findings), default=0), 60)
    for level, subject, detail in findings:
        text = textwrap.indent(detail, " " * 12).strip()
        print(f"  {level:8}{subject:{width}}  {text}")
    print()
