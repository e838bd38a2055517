"""The checks that import torch and Megatron, run in a process of their own.

A broken driver or a mismatched torch_npu can abort the process that imports it.
"""

import faulthandler
import importlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from mindspeed_ext import device, local_ranks
from mindspeed_ext.doctor.findings import Finding, Level, describe
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.patching import State

Report = dict[str, list[Finding]]

_STAGE_LIMIT_S = 300
_LAST_LINES = 20
_UNFINISHED = "the remaining checks"


def run(self_test: bool, **variables: str) -> Report:
    """The findings by section. If a process dies, its last output is one more section."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "report.json")
        command = [sys.executable, "-m", __name__, str(path)]
        if self_test:
            command.append("--self-test")
        env = os.environ | variables
        done = subprocess.run(command, env=env, capture_output=True, text=True, errors="replace")
        saved = json.loads(path.read_text()) if path.exists() else {"Device": []}
    report = {title: [Finding(*row) for row in rows] for title, rows in saved.items()}
    if done.returncode:
        death = f"the process ended with code {done.returncode}"
        report[list(report)[-1]].append(Finding("problem", _UNFINISHED, death))
    if any(finding.subject == _UNFINISHED for rows in report.values() for finding in rows):
        output = "\n".join(done.stderr.splitlines()[-_LAST_LINES:])
        report["Output of the failed process"] = [Finding("warning", "stderr", output)]
    return report


def _device() -> Iterator[Finding]:
    name = device.current().name

    import torch

    detail = f"backend {device.current().backend}"
    if name != "cpu":
        runtime = getattr(torch, name)
        detail = f"{runtime.device_count()} x {runtime.get_device_name(0)}, {detail}"
    yield Finding("ok", name, detail)


def _patches() -> Iterator[Finding]:
    manager = importlib.import_module("mindspeed_ext.megatron_adaptor").patch_manager
    try:
        manager.import_targets()
    except Exception as error:
        yield Finding("problem", "importing the targets", describe(error))
    for patch in manager.patches:
        state = manager.state(patch)
        level: Level = "warning" if state is State.WAITING else "ok"
        yield Finding(level, patch.target, f"{state.value} ({patch.feature})")


def _send_findings(check: Callable[[], Iterator[Finding]]) -> None:
    for finding in check():
        local_ranks.send_message(finding)


def _on_ranks(module: str) -> Iterator[Finding]:
    """The findings of `module.check` on every rank, as far as the ranks get."""

    findings: dict[str, Finding] = {}

    def keep_worst(finding: Finding) -> None:
        if findings.get(finding.subject, finding).level == "ok" or finding.level != "ok":
            findings[finding.subject] = finding

    ranks = local_ranks.two_ranks_if_possible()
    check = importlib.import_module(f"mindspeed_ext.doctor.{module}").check
    try:
        local_ranks.run_ranks(_send_findings, ranks, check, timeout=120, on_message=keep_worst)
    except local_ranks.RankError as error:
        keep_worst(Finding("problem", _UNFINISHED, str(error)))
    yield from findings.values()


def _keep_to_loopback() -> None:
    (interface,) = local_ranks.loopback_environment().values()
    os.environ.update(HCCL_SOCKET_IFNAME=interface, NCCL_SOCKET_IFNAME=interface)
    os.environ.pop("HCCL_IF_IP", None)


def _main(path: Path, self_test: bool) -> None:
    stages = {"Device": _device(), "Patches": _patches()}
    if self_test:
        _keep_to_loopback()
        stages |= {"Operators": _on_ranks("operators"), "Collectives": _on_ranks("collectives")}
    report: Report = {}
    for title, stage in stages.items():
        report[title] = []
        path.write_text(json.dumps(report))
        faulthandler.dump_traceback_later(_STAGE_LIMIT_S, exit=True)
        try:
            for finding in stage:
                report[title].append(finding)
        except Exception as error:
            why = str(error) if isinstance(error, ConfigError) else describe(error)
            report[title].append(Finding("problem", title.lower(), why))
            if title in ("Device", "Patches"):
                break
    path.write_text(json.dumps(report))


if __name__ == "__main__":
    _main(Path(sys.argv[1]), "--self-test" in sys.argv[2:])
