"""The tests marked `gpu`, and `benchmarks/gpu_check.py`, on the simulated GPU."""

import json
import re
import subprocess
import sys
import tomllib
from importlib import metadata

import pytest

from tests.manual import ROOT

FILES = [path for path in sorted(ROOT.glob("tests/**/test_*.py")) if "mark." + "gpu" in path.read_text("utf-8")]
SIMULATED = [path for path in FILES if path.name != "test_layer_kernels.py"]  # all of that one needs hardware
GROUPS = [[p] for p in SIMULATED if p.parent.name == "gpu"] + [[p for p in SIMULATED if p.parent.name != "gpu"]]


def python(env, *arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], env=env, cwd=ROOT, capture_output=True, text=True)


@pytest.mark.parametrize("files", GROUPS, ids=lambda files: files[0].stem if len(files) == 1 else "others")
def test_the_gpu_tests_pass(files, simulated_gpus):
    done = python(simulated_gpus(90, 4), "-m", "pytest", "-q", "-rs", "-p", "no:cacheprovider", "-m", "gpu", *files)
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout + done.stderr
    skips = re.findall(r"^SKIPPED .*", done.stdout, re.MULTILINE)
    assert [line for line in skips if not re.search("needs (a real GPU|Blackwell)|'fla'|select it with", line)] == []


def test_the_gpu_tests_need_no_development_package_but_pytest():
    extra = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["dev"]
    packages = {re.match(r"[\w-]+", line)[0].replace("-", "_").lower() for line in extra} | {"deepspeed", "wandb"}
    packages -= {"megatrain", "pytest", "triton", "setuptools"}
    modules = metadata.packages_distributions().items()
    hidden = [module for module, owners in modules if {name.replace("-", "_").lower() for name in owners} <= packages]
    assert {"hypothesis", "ml_dtypes", "deepspeed"} <= set(hidden)
    program = f"import sys, pytest; sys.modules.update(dict.fromkeys({hidden})); sys.exit(pytest.main(sys.argv[1:]))"
    arguments = ["-m", "gpu", "--collect-only", "-q", "--disable-plugin-autoload", "-p", "no:cacheprovider"]
    done = python(None, "-c", program, *arguments)
    assert done.returncode == 0 and "tests/gpu/test_ranks.py" in done.stdout, done.stdout + done.stderr


def check(env, out, *arguments):
    done = python(env, "benchmarks/gpu_check.py", "--toy", "--out", out, *arguments)
    assert out.exists(), done.stdout + done.stderr
    return done, json.loads(out.read_text())


def test_gpu_check_runs_every_part_on_two_gpus_and_leaves_one_report(simulated_gpus, tmp_path):
    done, report = check(simulated_gpus(90, 2), tmp_path / "report.json", "--minutes", 60)
    assert done.returncode == 0 and report["ok"], done.stdout + done.stderr
    results = {name: part["results"] for name, part in report["parts"].items()}
    assert list(results) == ["doctor", "training", "tests", "kernels", "step"]
    assert report["versions"]["torch"] == metadata.version("torch") and len(report["gpus"]) == 2
    assert results["doctor"]["ranks"] == 2 and results["doctor"]["collectives_gb_per_s"]["node"]
    assert [results["training"][recipe][-1]["step"] for recipe in ("fp8", "bf16")] == [2, 2]
    assert list(results["tests"].values()) == ["passed"] * 2
    assert sum(row.get("right", False) for row in results["kernels"]["measured"]) > 20
    assert sum("(chosen)" in row["name"] and row["h100_target"] == 1200 for row in results["kernels"]["measured"]) == 1
    assert [row["setting"] for row in results["step"]["measured"]["rows"] if row["tokens_per_s"]] == ["fp8", "bf16"]
    if not any(metadata.distributions(name="torchtitan")):
        assert results["step"]["measured"]["not_installed"] == ["torchtitan"] and "torchtitan is not" in done.stdout


def test_gpu_check_goes_on_past_a_failure_and_exits_1_if_our_own_step_crashes(simulated_gpus, tmp_path):
    env = simulated_gpus(80) | {"TRITON_PTXAS_PATH": tmp_path / "ptxas", "TRITON_CACHE_DIR": tmp_path}
    (tmp_path / "ptxas").write_text('#!/bin/sh\necho "release 12.8"; [ "$1" = --version ]\n')
    (tmp_path / "ptxas").chmod(0o755)
    done, report = check(env, tmp_path / "report.json", "--parts", "step", "kernels", "--minutes", 60)
    assert done.returncode == 1 and not report["ok"]
    assert [part["status"] for part in report["parts"].values()] == ["failed: exit code 1"] * 2
    assert "ptxas" in report["parts"]["kernels"]["output"]


def test_gpu_check_cuts_a_part_short_and_replaces_no_file(simulated_gpus, tmp_path):
    done, report = check(simulated_gpus(), tmp_path / "report.json", "--parts", "tests", "--minutes", 0.001)
    assert done.returncode == 1 and report["parts"]["tests"]["status"].startswith("cut short")
    done, same = check(simulated_gpus(), tmp_path / "report.json")
    assert done.returncode == 2 and same == report
