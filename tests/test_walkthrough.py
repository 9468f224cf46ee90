"""Follows docs/walkthrough.md word for word."""

import json
import random
import re
import subprocess

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.data.corpora import documents
from tests.launch.jobs import environment, free_port
from tests.manual import BLOCK, ROOT


@pytest.mark.manual
def test_the_walk(tmp_path):
    page, draw = (ROOT / "docs/walkthrough.md").read_text(encoding="utf-8"), random.Random(0)
    words = ["".join(chr(0x4E00 + draw.randrange(600)) for _ in range(2)) for _ in range(300)]
    english, chinese = documents(1500), ["".join(draw.choices(words, k=60)) + "。" for _ in range(1500)]
    for name, texts in (("english", english), ("chinese", chinese)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "all.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    chats = [{"prompt": text[:60], "completion": reply[:30]} for text, reply in zip(english, chinese, strict=True)]
    (tmp_path / "chats.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in chats))
    (tmp_path / "lab.yaml").write_text(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])
    for _, _, commands in BLOCK.findall(page):
        env = environment(tmp_path, PET_MASTER_PORT=free_port())
        subprocess.run(["bash", "-exc", commands], cwd=tmp_path, env=env, check=True)

    base, cooled = (
        [json.loads(line) for line in (tmp_path / "runs" / name / "metrics.jsonl").read_text().splitlines()]
        for name in ("base", "cooled")
    )
    first, last = base[0]["val_loss_by_source"], cooled[-1]["val_loss_by_source"]
    assert len(last) == 2 and all(last[source] < first[source] - 1 for source in last)
    assert cooled[-1]["step"] == 50 and cooled[-1]["lr"] == pytest.approx(8e-4)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "exports/chat")
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "Hello"}], return_tensors="pt")
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "exports/chat")(**prompt).logits.isfinite().all()
