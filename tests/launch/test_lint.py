"""No container engine runs in CI, so the images are linted, and checked against the files that they copy."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

from tests.launch.jobs import LAUNCH, ROOT

TOOLS = Path(sys.executable).parent
DOCKERFILES = sorted(ROOT.glob("docker/*.Dockerfile"))


def test_shellcheck_passes():
    subprocess.run(
        [TOOLS / "shellcheck", "-x", *LAUNCH.iterdir(), "docker/install.sh", *ROOT.glob("tests/launch/*.sh")],
        cwd=ROOT,
        check=True,
    )


def test_hadolint_passes():
    assert len(DOCKERFILES) == 2
    subprocess.run([TOOLS / "hadolint", *DOCKERFILES], check=True)


def test_images_name_only_extras_and_files_that_exist():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    sent = re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.M)
    assert [name for name in sent if not (ROOT / name).exists()] == []
    for file in DOCKERFILES:
        [named] = re.findall(r"install\.sh (\S+)", file.read_text())
        assert set(named.split(",")) <= set(extras)
        assert set(re.findall(r"/opt/megatrain/(\S+)", file.read_text())) <= set(sent)
