"""Heavy imports are lazy."""

import subprocess
import sys

from tests.recovery.runs import arguments


def test_help_and_refusals_import_no_torch():
    script = """
import sys
from megatrain.cli import main
for arguments, code in ((["--help"], 0), (["train", "train.stpes=1"], 2), (["train", "parallel.tp=3"], 2)):
    try:
        main(arguments)
    except SystemExit as stop:
        assert stop.code == code
assert "torch" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Did you mean train.steps?" in done.stderr and "Traceback" not in done.stderr


def test_a_lone_run_and_its_report_import_only_what_they_use(tmp_path):
    script = """
import sys
from contextlib import suppress
from megatrain.cli import main
with suppress(SystemExit):
    main(sys.argv[2:])
assert not set(sys.argv[1].split()) & sys.modules.keys(), set(sys.argv[1].split()) & sys.modules.keys()
"""
    for unused, command in (
        ("torch._dynamo matplotlib wandb datasets", ["train", *arguments(tmp_path / "run", "precision.recipe=fp8")]),
        ("torch", ["report", tmp_path / "run", "--out", tmp_path / "page.html"]),
    ):
        subprocess.run([sys.executable, "-c", script, unused, *command], check=True)
    assert (tmp_path / "page.html").exists()
