"""Commands at a size that the interpreter gets through in seconds."""

import json

from tests.infer.models import command

TOY = """
    model.num_hidden_layers=2 model.n_routed_experts=4 model.max_position_embeddings=16 data.seq_len=16
    data.vocab_size=512 train.global_batch_size=1 train.validation_sequences=1 train.log_every=1
    optimizer.warmup_steps=1
""".split()  # noqa: SIM905


def succeed(capsys, *arguments):
    """All that a command printed. It must exit 0."""
    code, out, err = command(capsys, *arguments)
    assert code == 0, out + err
    return out + err


def rows(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def check_each_recipe_once(monkeypatch):
    """Later commands of this process reuse a verdict of the self-check, which takes longer than the rest of them."""
    from megatrain.precision import choice

    passed, real = set(), choice.kernel_checks

    def checks(precision, shapes):
        if precision.kernels not in passed:
            yield from real(precision, shapes)
            passed.add(precision.kernels)

    monkeypatch.setattr(choice, "kernel_checks", checks)


def skip_kernel_checks(monkeypatch):
    monkeypatch.setattr("megatrain.precision.choice.kernel_checks", lambda *_: iter(()))
