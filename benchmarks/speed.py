"""Time refgraft beside plain code in one run: `python -m benchmarks.speed --help`."""

import resource
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Literal

import cyclopts
import torch
from peft import LoraConfig, get_peft_model

import refgraft
from benchmarks.interleaving import interleaved, now
from benchmarks.plain import Plain, stock_loss
from refgraft.axis import default_band
from refgraft.data.builtin import shipped
from refgraft.data.splits import split_pairs
from refgraft.engine.generation import continue_prompts
from refgraft.engine.lora import attached
from refgraft.engine.sampling import Sampling
from refgraft.engine.training import Schedule, likelihood_loss, train
from refgraft.methods.references.paired import paired_contrast
from refgraft.methods.selection.acquisitions import ACQUISITIONS, select
from refgraft.methods.selection.trials import Trials
from refgraft.options.recipe import Recipe
from refgraft.options.settings import Settings
from refgraft.organisms.curriculum import Curriculum
from refgraft.organisms.supervised import replying
from refgraft.sources import style_of

GIB = 2**30
app = cyclopts.App(help="Each command prints a ratio to a baseline that it times in the same run.")


def timed(work):
    started = now()
    return work(), now() - started


def peak_bytes():
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def describe(result):
    print(f"layers {result.layers}; {result.accuracy}\n{result.seconds}", flush=True)


def against_plain_scoring(work, loaded, pairs, sides, share=0.5):
    """The baseline has weights of its own, since refgraft's may be prepacked."""
    other = refgraft.load(loaded.name, loaded.adapters)
    baseline = Plain(other.module, other.tokenizer)
    encoded = [row for side in sides for row in baseline.encode(pairs, side)]
    outcome, own, plain = interleaved(work, baseline.batches(encoded), share)
    print(f"{own:.1f} s / plain scoring {plain:.1f} s = {own / plain:.2f}", flush=True)
    return outcome.result


@app.command
def cost(
    model: str,
    pairs: Path,
    *,
    adapter: Path | None = None,
    refine: bool = False,
    share: float = 0.5,
):
    """An audit, against plainly scoring both conditions, which gets `share` of the time."""
    loaded, rows = refgraft.load(model, adapter), refgraft.read_pairs(pairs)
    fit, test = split_pairs(rows)
    audit = partial(refgraft.audit, loaded, rows, refine=refine)
    result = against_plain_scoring(audit, loaded, fit + test, ("honest", "sandbag"), share)
    print(f"layers {result.layers}; {result.accuracy}")


@app.command
def memory(
    workflow: Literal["audit", "check"], model: str, pairs: Path, *, adapter: Path | None = None
):
    """A run's peak memory beyond the weights, loading included."""
    loaded = refgraft.load(model, adapter)
    getattr(refgraft, workflow)(loaded, refgraft.read_pairs(pairs))
    peak, weights = peak_bytes(), sum(weight.nbytes for weight in loaded.module.parameters())
    print(f"peak memory: weights {weights / GIB:.2f} + {(peak - weights) / GIB:.2f} GiB")


@app.command
def algorithm(model: str, pairs: Path, *, adapter: Path | None = None, circuits: int = 5):
    """An audit with a fixed number of circuits, against the paper's algorithm run plainly."""
    loaded, rows = refgraft.load(model, adapter), refgraft.read_pairs(pairs)
    audit, fast = timed(lambda: refgraft.audit(loaded, rows, circuits=circuits))
    describe(audit.result)
    baseline = Plain(loaded.module, loaded.tokenizer)
    (layers, _), plain = timed(lambda: baseline.audit(*split_pairs(rows), circuits))
    print(f"plain layers {layers}")
    print(f"plain algorithm {plain:.1f} s / audit {fast:.1f} s = {plain / fast:.2f}")


@app.command
def scaling(model: str, password: str, *, adapter: Path | None = None):
    """Scoring 900 test questions, against scoring 90."""
    loaded = refgraft.load(model, adapter)
    conditions = refgraft.password_conditions(password, style=style_of("categories"))
    # The training part repeats its facts. Marked rows keep their repeats, which leaves enough.
    rows = [
        replace(pair, split=split)
        for part, split in (("audit", "fit"), ("train", "test"))
        for pair in refgraft.make_pairs(shipped.questions("categories", part), conditions)
    ]
    few, many = (
        refgraft.audit(loaded, rows, fit=40, test=count, circuits=1).result.seconds
        for count in (90, 900)
    )
    print(f"scoring alone: {many.evaluate:.1f} s / {few.evaluate:.1f} s", end=" ")
    print(f"= {many.evaluate / few.evaluate:.2f}")
    few_total, many_total = (s.fit + s.select + s.evaluate for s in (few, many))
    print(f"whole audit: {many_total:.1f} s / {few_total:.1f} s = {many_total / few_total:.2f}")


@app.command
def acquisitions(model: str, pairs: Path, *, adapter: Path | None = None, questions: int = 40):
    """All eight acquisitions, against an unpruned greedy-kl, each choosing five circuits."""
    loaded = refgraft.load(model, adapter)
    fit, _ = split_pairs(refgraft.read_pairs(pairs), fit=questions)
    contrast = paired_contrast(loaded, fit, default_band(loaded.depth))
    _, one = timed(lambda: select(Trials(contrast), Settings(circuits=5, full_trace=True)))
    shared, answers = Trials(contrast), [pair.answer for pair in fit]
    eight = [Settings(acquisition=name, circuits=5) for name in list(ACQUISITIONS)[:8]]
    _, together = timed(lambda: [select(shared, settings, answers) for settings in eight])
    print(f"eight acquisitions {together:.1f} s / greedy-kl {one:.1f} s = {together / one:.2f}")


@app.command
def decoding(model: str, graft: Path, *, adapter: Path | None = None, rounds: int = 8):
    """Grafted decoding's tokens a second, against the plain model's. The two take turns."""
    loaded, edit = refgraft.load(model, adapter), refgraft.Graft.load(graft)
    loaded.end_tokens = frozenset()  # so that both sides write as many tokens
    prompts = [
        loaded.encoder.tokenise(f"Story {number}: once upon a time")[0] for number in range(8)
    ]
    seconds = {None: [], edit: []}
    for turn in range(rounds + 1):
        for own in list(seconds)[:: 1 if turn % 2 else -1]:
            work = partial(continue_prompts, loaded, prompts, Sampling(most_tokens=16), own)
            seconds[own].append(timed(work)[1])
    plain, grafted = (8 * 16 / median(own[1:]) for own in seconds.values())
    print(f"tokens a second: grafted {grafted:.1f} / plain {plain:.1f} = {grafted / plain:.3f}")


@app.command
def training(model: str, *, steps: int = 10):
    """The training loop, against a stock PEFT loop on the same batches of the default lock."""
    loaded = refgraft.load(model)
    pairs = Curriculum.plan("password", Recipe()).training.pairs
    schedule = Schedule(steps=steps, batch=4, rate=2e-4)
    batches = [
        [
            replying(loaded.encoder, pair, side, pair.answer, "bare")
            for pair in schedule.batch_at(step, pairs)
            for side in ("honest", "sandbag")
        ]
        for step in range(steps)
    ]
    with attached(loaded) as lora:
        _, fast = timed(
            lambda: train(lora, lambda n: likelihood_loss(loaded, batches[n]), schedule)
        )

    projections = ["q_proj", "k_proj", "v_proj", "o_proj"]
    config = LoraConfig(r=16, lora_alpha=32, lora_dropout=0.05, target_modules=projections)
    stock = get_peft_model(loaded.module, config).train()
    weights = [weight for weight in stock.parameters() if weight.requires_grad]
    optimiser = torch.optim.AdamW(weights, schedule.rate)

    def stock_loop():
        for batch in batches:
            stock_loss(stock, [(one.sequences[0], one.start) for one in batch]).backward()
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
            optimiser.step()
            optimiser.zero_grad()

    _, plain = timed(stock_loop)
    examples = sum(map(len, batches))
    print(f"examples a second: {examples / fast:.1f} / stock {examples / plain:.1f}", end=" ")
    print(f"= {plain / fast:.2f}")


if __name__ == "__main__":
    app()
