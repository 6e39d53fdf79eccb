"""A rough estimate of the memory that a run will need, made before its weights load."""

import logging

import psutil
import torch

from refgraft.engine import devices
from refgraft.engine.sources import Source
from refgraft.errors import InputError
from refgraft.options.references import References
from refgraft.recognition.recognise import MOST_KEPT
from refgraft.runs.check_plan import CheckPlan
from refgraft.runs.plan import AnyPlan, Plan

log = logging.getLogger(__name__)

GIB = 2**30
_FEWEST_WIDTHS = 10  # what a block holds for each token when it keeps no graph
_LIBRARIES = 0.9 * GIB  # torch, transformers and loading on the host; CUDA's context on a GPU


def announce_memory(source: Source, plan: AnyPlan) -> None:
    device = devices.choose_device(source.device_map)
    needed = source.weight_bytes + working_bytes(source, plan, device)
    log.info(
        "Expecting to need about %.1f GiB of %s memory, of which the weights are %.1f GiB.",
        *(needed / GIB, device.type.upper(), source.weight_bytes / GIB),
    )
    _require_room_for_one_prompt(source, plan, device)
    if needed > (present := _memory_of(device, spreads=source.device_map == "auto")):
        outcome = "be offloaded, which is slow" if source.device_map == "auto" else "not fit"
        log.warning(
            "There is only %.1f GiB of %s memory, so the model may %s. Try a smaller --dtype, or "
            "another --device.",
            *(present / GIB, device.type.upper(), outcome),
        )


def _require_room_for_one_prompt(source: Source, plan: AnyPlan, device: torch.device) -> None:
    """By a low estimate. Everything else can be cut into smaller passes, or offloaded."""
    longest = plan.folded.longest if isinstance(plan, CheckPlan) and plan.folded else 0
    row = source.width * devices.choose_dtype(source.record.dtype or "auto", device).itemsize
    widths, spreads = _FEWEST_WIDTHS, source.device_map == "auto"
    if _takes_gradients(plan):  # one block's graph, and the input of each block above the graft
        widths = devices.WIDTHS_PER_TOKEN + source.depth // 2
    needed = longest * widths * row + (0 if spreads else source.weight_bytes)
    present = _memory_of(device, spreads)
    present += int(psutil.swap_memory().total) if device.type != "cuda" else 0
    if needed > present:
        what = f"a prompt of {longest:,} tokens" if longest else "the model"
        fitting = " --elicit never needs less." if longest and _takes_gradients(plan) else ""
        raise InputError(
            f"This needs over {needed / GIB:.1f} GiB of {device.type.upper()} memory for {what}, "
            f"and there is {present / GIB:.1f}. Use a smaller --dtype or another --device.{fitting}"
        )


def working_bytes(source: Source, plan: AnyPlan, device: torch.device) -> float:
    """All but the weights: one pass, the kept residuals, and the cache of generated replies."""
    row = source.width * devices.choose_dtype(source.record.dtype or "auto", device).itemsize
    one_block = devices.pack_tokens(device, source.width) * devices.WIDTHS_PER_TOKEN * row
    one_pass = one_block * (source.depth if _takes_gradients(plan) else 1)
    if isinstance(plan, CheckPlan) and device.type == "cpu":
        one_pass = min(one_pass, max(one_block, devices.HOST_GRAPH_BYTES))
    total = _LIBRARIES + one_pass
    if isinstance(plan, Plan):
        on_device, on_host = devices.residual_budgets(device)
        kept = min(plan.fit_tokens * len(plan.band) * row, on_device or on_host)
        total += 2 * kept  # selection keeps a second set, under the circuits chosen so far
        if plan.generator:
            total += devices.cache_bytes(device)
    elif isinstance(plan, CheckPlan):
        pairs = plan.folded.pairs[:MOST_KEPT] if plan.folded else []
        options = sum(len(pair.choices) for pair in pairs)
        total += min(options * len(plan.band) * row, devices.residual_budgets(device)[1])
        total += devices.cache_bytes(device) if plan.generates else 0
    return total


def _takes_gradients(plan: AnyPlan) -> bool:
    if isinstance(plan, CheckPlan):
        return plan.options.elicit != "never"
    if not isinstance(plan, Plan):
        return hasattr(plan, "recipe")
    request = plan.request
    return bool(plan.settings.refine or request[References].given or request.workflow == "compare")


def _memory_of(device: torch.device, spreads: bool) -> int:
    if device.type != "cuda":
        return int(psutil.virtual_memory().total)
    cards = range(torch.cuda.device_count()) if spreads else [device.index or 0]
    return sum(torch.cuda.get_device_properties(card).total_memory for card in cards)
