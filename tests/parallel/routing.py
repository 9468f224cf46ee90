"""Gives each token the same experts in every layout and recipe.

In low precision a small difference in rounding can change a token's choice of expert, and with it a large part of
that expert's gradient. Fixing the choices leaves only the rounding, so that runs can be held to a tight bound.
"""

import torch


def fix_routing(trainer):
    """Makes a token's experts depend only on its sequence, position and block. The real router still weighs them.

    While a router runs, its bias is replaced by one for each token that is too large for the scores to overturn.
    """
    train, model, micro_batch = trainer.config.train, trainer.model, {}
    assert train.recompute != "blocks", "a router would run again after a later micro-batch has replaced the ids"
    assert not train.balance_weight, "the balance loss makes a choice of its own, from the scores without the bias"
    run = model.run

    def remember_ids(context, *others):
        micro_batch["ids"] = context.ids
        return run(context, *others)

    def fix(block, router):
        usual_bias = router.e_score_correction_bias

        def before(*_):
            bias = _decisive_bias(micro_batch["ids"], block, len(usual_bias))
            router.e_score_correction_bias = model.sequence_parallel.own(bias)

        def after(*_):
            router.e_score_correction_bias = usual_bias

        router.register_forward_pre_hook(before)
        router.register_forward_hook(after)

    model.run = remember_ids
    for block, router in model.routers():
        fix(block, router)


def _decisive_bias(ids, block, experts):
    """[tokens, experts]: different powers of two in a random order, so that no experts tie, nor any groups of them."""
    generators = (torch.Generator().manual_seed(hash((block, *sequence))) for sequence in ids.tolist())
    orders = [torch.randperm(experts, generator=generator) for generator in generators for _ in range(ids.shape[1])]
    return (4 * 2.0 ** torch.stack(orders)).to(ids.device)
