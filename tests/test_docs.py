import re
import runpy
import shlex
import shutil
import subprocess

import pyarrow
import pytest

from megatrain.config import load_config
from tests.data.corpora import jsonl
from tests.launch.jobs import environment, free_port
from tests.manual import ROOT, shortened, steps_of, write_texts
from tests.recovery.runs import command

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_tables_of_keys_are_current():
    script = runpy.run_path(str(ROOT / "docs" / "update_configuration.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["page"](), "run docs/update_configuration.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    text = page.read_text(encoding="utf-8")
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", text):
        file = page.parent / target if target else page
        assert file.exists(), target
        headings = re.findall(r"^#+ (.*)", file.read_text(encoding="utf-8"), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings], anchor
    for target in re.findall(r"\b(?:benchmarks|launch|docker|tests)/[\w/.-]+\.(?:py|sh|sbatch)\b", text):
        assert (ROOT / target).exists(), target


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


def execute(line, folder):
    """A plain command runs in this process, which saves its start-up."""
    line = shortened(line, train__steps=2, train__validation_sequences=2)
    if line.startswith("megatrain ") and not re.search(r"[>*]", line):
        ended = command(*shlex.split(line)[1:])
        assert ended.code == 0, f"{line}\n{ended.text}"
    else:
        env = environment(folder, PET_MASTER_PORT=free_port(), WANDB_ERROR_REPORTING="false")
        subprocess.run(line, shell=True, env=env, check=True)


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    """The texts and models that the pages take for granted."""
    folder = tmp_path_factory.mktemp("workspace")
    texts = write_texts(folder)
    (folder / "my.yaml").write_text("base: tiny\ndata: {path: my-texts}\n")
    (folder / "web").mkdir()
    with pyarrow.CompressedOutputStream(str(folder / "web/0.jsonl.zst"), "zstd") as stream:
        stream.write(jsonl(texts))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        execute("megatrain train data.path=my-texts", folder)
        execute("megatrain export runs/tiny --out tiny-hf", folder)
        execute("megatrain train data.path=my-texts model.num_nextn_predict_layers=0 run.dir=theirs", folder)
        execute("megatrain export theirs --out their-model", folder)
    return folder


@pytest.mark.parametrize("page", [page for page in PAGES[1:] if any(steps_of(page))], ids=lambda page: page.name)
def test_the_pages_commands_run(page, workspace, tmp_path, monkeypatch):
    """The README's are in test_new_user.py."""
    monkeypatch.chdir(folder := shutil.copytree(workspace, tmp_path / "work"))
    names = {}
    for language, code in steps_of(page):
        exec(code, names) if language == "python" else execute(code, folder)


def test_the_pages_configs_are_valid(tmp_path):
    blocks = [block for page in PAGES for block in re.findall(r"```yaml\n(.*?)```", page.read_text("utf-8"), re.DOTALL)]
    configs = [block for block in blocks if re.search("^(model|data|train):", block, re.MULTILINE)]
    for block in configs:
        (tmp_path / "my.yaml").write_text(block)
        assert load_config([str(tmp_path / "my.yaml")]) != load_config(["run.dir=runs/my"])
    assert len(configs) >= 3
