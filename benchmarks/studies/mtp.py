"""No MTP, DeepSeek's causal chain, and independent parallel heads, each of depth 2.

Acceptance is the share of drafts that `generate --draft-depth 2` keeps, so at depth 2 it is how often both are kept.
The prompts are 128 validation excerpts of 32 tokens, and each gets 64 more. Sampling is not seeded, since a seed
changes the rule by which drafts are kept, so that column varies a little from one call to the next.
"""

import json
from pathlib import Path

from runs import Study, changes, spread, table

from megatrain.data import open_corpus

DEPTH = "model.num_nextn_predict_layers=2"


def write_prompts(study: Study) -> Path:
    corpus, file = open_corpus(study.config), study.dir / "prompts.jsonl"
    excerpts = corpus.validation(range(min(128, corpus.validation_samples)))[:, :32]
    file.write_text("".join(json.dumps({"prompt": corpus.tokenizer.decode(ids)}) + "\n" for ids in excerpts))
    return file


def main() -> None:
    study = Study(__doc__)
    runs = study.train({"fp32": "", "chain": DEPTH, "parallel": f"{DEPTH} model.mtp_style=parallel"})
    scores = {arm: study.ask("eval", folders) for arm, folders in runs.items()}
    losses = {arm: [score["loss"] for score in scores[arm]] for arm in runs}
    names = {"fp32": "Off", "chain": "Chain", "parallel": "Parallel heads"}
    table(
        ["MTP", "Next-token loss", "Against off"],
        ([names[arm], spread(losses[arm]), changes(losses[arm], losses["fp32"])] for arm in runs),
    )
    options, rows = ["--prompts", write_prompts(study), "--draft-depth", 2, "--max-new-tokens", 64, "--ignore-eos"], []
    for arm in ("chain", "parallel"):
        reports = [study.ask("generate", runs[arm], *options, "--temperature", temperature) for temperature in (0, 1)]
        for k in range(2):
            kept = [spread([report["acceptance"][k] for report in own], ".1%") for own in reports]
            rows.append([names[arm], str(k + 1), spread([score["mtp_loss"][k] for score in scores[arm]], ".3f"), *kept])
    table(["MTP", "Depth", "Its loss", "Acceptance, greedy", "Acceptance, temperature 1"], rows)


if __name__ == "__main__":
    main()
