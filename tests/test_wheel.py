"""The built wheel, used away from the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    source = tmp_path_factory.mktemp("source")
    shutil.copytree(ROOT / "mindspeed_ext", source / "mindspeed_ext")
    for name in ("pyproject.toml", "README.md", "features", "patches"):
        shutil.copy(ROOT / name, source, follow_symlinks=False)
    build = "import setuptools.build_meta as backend; backend.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    (path,) = (source / "dist").iterdir()
    return path


def test_it_is_pure_python_and_complete_and_pins_nothing(wheel):
    assert wheel.name.endswith("-py3-none-any.whl")
    archive = zipfile.ZipFile(wheel)
    files = (path for path in (ROOT / "mindspeed_ext").rglob("*") if path.is_file())
    expected = {str(path.relative_to(ROOT)) for path in files if path.suffix != ".pyc"}
    assert {name for name in archive.namelist() if ".dist-info" not in name} == expected
    (metadata,) = (name for name in archive.namelist() if name.endswith("METADATA"))
    lines = archive.read(metadata).decode().splitlines()
    needs = [line.partition(";")[0] for line in lines if line.startswith("Requires-Dist")]
    assert "Requires-Dist: megatron-core>=0.12.1" in needs
    assert not any("==" in line or "<" in line for line in needs)


def test_its_command_works_away_from_the_checkout(wheel, tmp_path):
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    code = "import mindspeed_ext.cli as cli; print(cli.__file__); exit(cli.main())"
    result = subprocess.run(
        [sys.executable, "-c", code, "plan", "--world-size=8", "--html=plan.html"],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(tmp_path / "site")},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.startswith(str(tmp_path / "site"))
    assert "World size 8" in (tmp_path / "plan.html").read_text()
