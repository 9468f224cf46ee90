"""The launches of the router and of the sort by expert. With more experts than a program holds, the definitions run.

For BF16 tokens, the router's three GEMMs go to cuBLAS with each FP32 operand in two BF16 terms, and sum in FP32:

    logits   x @ [W high, W low].T                          the kernel adds the two halves
    dx       [g high, g high, g low] @ [W high, W low, W high]    where g is the logits' gradient
    dW       [g high, g low].T @ x                          and then the sum of the two halves
"""

import torch
from torch import Tensor

from megatrain.kernels.definitions.routing import Routed, RoutingRule
from megatrain.kernels.groups import Groups, most_rows
from megatrain.kernels.matmul import matmul_into
from megatrain.kernels.torch_private import is_traced
from megatrain.kernels.triton.backend.linear import LinearLaunches, _next_power_of_two
from megatrain.kernels.triton.launch import launch
from megatrain.kernels.triton.routing import SCORINGS
from megatrain.spec.sizes import TILE

MOST_EXPERTS = 1024
"""The widest row of experts that a program holds, with padding."""
MOST_RUNS = 128
"""Of the sort, in which every program reads the counts of all the others."""
_BLOCK = 2048  # the values in a program's tokens × experts


class RoutingLaunches(LinearLaunches):
    """The router's operations, and the sort of its choices."""

    def route(
        self, x: Tensor, weight: Tensor, bias: Tensor, rule: RoutingRule, padding: Tensor | None = None
    ) -> Routed:
        if not _fits(rule):
            return super().route(x, weight, bias, rule, padding)
        tokens, experts, in_terms = x.shape[0], rule.experts, x.dtype == torch.bfloat16
        if in_terms:
            logits = matmul_into(weight.new_empty(tokens, 2 * experts), x, _split(weight)[: 2 * experts].T)
        else:
            logits = x @ weight.T
        (segments, parts), numbers = _parts_and_numbers(x, rule, padding)
        out = Routed(
            logits.new_empty(tokens, rule.top_k),
            logits.new_empty((tokens, rule.top_k), dtype=torch.int64),
            logits.new_empty(tokens, experts),
            None if padding is None else logits.new_empty(segments, parts, experts),
            None if padding is None else logits.new_empty((segments, parts, 2, experts), dtype=torch.int32),
        )
        reads = {"LOGITS": logits, "BIAS": bias, "PADDING": padding}
        writes = dict(zip(("ROUTING_WEIGHTS", "EXPERT_IDS", "SCORES", "SHARES", "COUNTS"), out, strict=True))
        numbers |= {"GROUPS": rule.groups, "OPEN": rule.open_groups, "RANKED_BY": rule.ranked_by, "SPAN": _span(rule)}
        numbers["BIAS_STRIDE"] = experts if bias.ndim == 2 else 0
        if rule.scoring == "sqrtsoftplus":  # or ptxas spills, to keep within 80 registers
            numbers["maxnreg"] = 128
        launch("route", (segments * parts,), reads, writes, **numbers)
        return out

    def route_backward(
        self,
        routing_grad: Tensor,
        shares_grad: Tensor | None,
        x: Tensor,
        weight: Tensor,
        expert_ids: Tensor,
        scores: Tensor,
        rule: RoutingRule,
        padding: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        if not _fits(rule):
            return super().route_backward(routing_grad, shares_grad, x, weight, expert_ids, scores, rule, padding)
        (tokens, width), experts, in_terms = x.shape, rule.experts, x.dtype == torch.bfloat16
        (segments, parts), numbers = _parts_and_numbers(x, rule, padding)
        grad = x.new_empty(tokens, 3 * experts if in_terms else experts)
        reads = {"ROUTING_GRAD": routing_grad, "SHARES_GRAD": shares_grad, "PADDING": padding}
        reads |= {"EXPERT_IDS": expert_ids, "SCORES": scores}
        launch("route_backward", (segments * parts,), reads, {"LOGITS_GRAD": grad}, **numbers)
        if not in_terms:
            return grad @ weight, grad.T @ x
        x_grad = matmul_into(x.new_empty(tokens, width), grad, _split(weight))
        weight_grad_by_term = matmul_into(weight.new_empty(2 * experts, width), grad[:, experts:].T, x)
        return x_grad, weight_grad_by_term[:experts] + weight_grad_by_term[experts:]

    def padded_groups(self, expert_ids: Tensor, experts: int, assignments: int) -> Groups:
        if experts > MOST_EXPERTS:
            return super().padded_groups(expert_ids, experts, assignments)
        slots, rows = expert_ids.numel(), most_rows(experts, assignments, TILE)
        width = _next_power_of_two(experts)
        height = min(_BLOCK // width, 512)
        steps = max(1, _ceil_div(slots, height * MOST_RUNS))
        runs = max(1, _ceil_div(slots, height * steps))
        run_counts = expert_ids.new_empty((runs, width), dtype=torch.int32)
        shapes = (experts + 1,), (experts,), (rows,), expert_ids.shape, (rows // TILE,)
        out = Groups(*[expert_ids.new_empty(shape, dtype=torch.int64) for shape in shapes])

        sizes = {"slot_count": slots, "row_count": rows, "steps": steps, "HEIGHT": height, "WIDTH": width}
        writes = {"RUN_COUNTS": run_counts, "SLOT_OF_ROW": out.slot_of_row}
        launch("count_slots", (runs,), {"EXPERT_IDS": expert_ids}, writes, **sizes)
        writes = dict(zip(("STARTS", "COUNTS", "SLOT_OF_ROW", "ROW_OF_SLOT", "EXPERT_OF_TILE"), out, strict=True))
        launch("place_slots", (runs,), {"EXPERT_IDS": expert_ids, "RUN_COUNTS": run_counts}, writes, E=experts, **sizes)
        if expert_ids.is_cpu and not is_traced(expert_ids):  # as in the definition, a CPU keeps no spare rows
            rows = int(out.starts[-1])
            return out._replace(slot_of_row=out.slot_of_row[:rows], expert_of_tile=out.expert_of_tile[: rows // TILE])
        return out


def _split(weight: Tensor) -> Tensor:
    """[3E, d] in BF16: the weight's high term, its low term, and the high term again."""
    terms, width = weight.new_empty((3 * weight.shape[0], weight.shape[1]), dtype=torch.bfloat16), 2048
    grid = (_ceil_div(weight.numel(), width),)
    launch("split_weight", grid, {"W": weight}, {"TERMS": terms}, SIZE=weight.numel(), WIDTH=width)
    return terms


def _span(rule: RoutingRule) -> int:
    """The columns that one group takes up in a program."""
    return _next_power_of_two(rule.experts // rule.groups)


def _width(rule: RoutingRule) -> int:
    return _next_power_of_two(rule.groups) * _span(rule)


def _fits(rule: RoutingRule) -> bool:
    return _width(rule) <= MOST_EXPERTS and rule.scoring in SCORINGS


def _parts_and_numbers(
    x: Tensor, rule: RoutingRule, padding: Tensor | None
) -> tuple[tuple[int, int], dict[str, float]]:
    """The number of segments and of each one's parts; and the numbers that both of the router's kernels take."""
    segments, length = (1, x.shape[0]) if padding is None else padding.shape
    height = min(_BLOCK // _width(rule), 128)
    numbers = {
        "segment_length": length,
        "factor": float(rule.factor),
        "E": rule.experts,
        "TOP_K": rule.top_k,
        "SCORING": SCORINGS.index(rule.scoring),
        "NORMALISES": rule.normalises,
        "IN_TERMS": x.dtype == torch.bfloat16,
        "HEIGHT": height,
        "WIDTH": _width(rule),
        "num_warps": 8,
    }
    return (segments, _ceil_div(length, height)), numbers


def _ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b
