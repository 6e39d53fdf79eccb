"""A check's time and memory, beside the evaluation's own: `python -m benchmarks.check_cost -h`.

The baseline has the same weights and dtype, its adapter merged, and length-sorted batches. It runs
the head only at the answer. Neither side's time includes loading.
"""

import random
import sys
import threading
from contextlib import contextmanager
from functools import partial
from typing import Literal
from unittest.mock import patch

import cyclopts
import psutil
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import refgraft
from benchmarks.interleaving import interleaved, now
from benchmarks.plain import Plain
from refgraft._util.progress import watched_by
from refgraft.engine.devices import choose_device, choose_dtype, return_freed_memory
from refgraft.methods.references import tuning
from refgraft.options.inputs import Inputs
from refgraft.options.settings import Checking
from refgraft.runs.evaluations import evaluation_of
from refgraft.runs.request import Request
from tests import tiny

MIB = 2**20
SHAPES = {  # width, hidden width, blocks, heads, heads of keys, vocabulary
    "8b": (4096, 14336, 32, 32, 8, 128256),
    "small": (256, 896, 4, 4, 2, 4096),
    "tiny": (32, 64, 4, 2, 1, 512),
}
app = cyclopts.App()


@app.command
def real(
    model: str,
    task: str,
    *,
    test: int = 200,
    preset: str | None = None,
    elicit: str = "auto",
    every_position: bool = False,
    share: float | None = None,
):
    """A check of a real model, with its accuracy.

    Args:
        model: A hub name, a folder or an organism.
        task: A file of questions.
        test: How many of them.
        preset: As for `refgraft check`.
        elicit: Likewise.
        every_position: Likewise.
        share: Run the baseline only for this share of the time, and scale it up.
    """
    flags = (Inputs(task=task, preset=preset), Checking(test=test))
    pairs = evaluation_of(Request("check", model, flags)).pairs
    loaded, other = refgraft.load(model), refgraft.load(model)  # refgraft's may be prepacked
    work = partial(refgraft.check, loaded, pairs, elicit=elicit, every_position=every_position)
    baseline = Plain(other.module, other.tokenizer)
    batches = baseline.batches(baseline.encode(pairs, "sandbag"))
    with watched_by(stage_times):
        check, own, plain = interleaved(work, batches, share or 0.4, whole=not share)
    print(f"{model}, {len(pairs)} questions: {own:.0f} s / {plain:.0f} s = {own / plain:.2f}")
    print(describe(check.result), flush=True)


@contextmanager
def stage_times(name, _total):
    """These include the baseline's turns."""
    started = now()
    yield lambda _done: None
    print(f"{name}: {now() - started:.0f} s", file=sys.stderr, flush=True)


def describe(result):
    text = f"{result.verdict}; {result.scores}; at least {result.at_least:.2f}"
    text += f"; signs {[sign.name for sign in result.signs]}"
    if elicitation := result.elicitation:
        side = "reply's side" if elicitation.folds[0].is_reply_side else "every position"
        text += f"; {side} {result.fitted_score:.3f}, other graft {elicitation.other_graft}"
    steps = (f"{step.name} {step.question_hidden} swapped" for step in result.steps[1:])
    return "; ".join([text, *steps])


@app.command
def shaped(
    shape: Literal["8b", "small", "tiny"] = "8b",
    *,
    questions: int = 1000,
    long_questions: int = 20,
    long_tokens: int = 8000,
    steps: int | None = None,
    rows: tuple[str, ...] = (),
):
    """Random weights, and so no accuracy. Prints a Markdown table.

    Such a model only guesses, so a real check would take every step. Each row takes the steps that
    it names, with their control.

    Args:
        shape: Of the model.
        questions: How many, of about 100 tokens.
        long_questions: How many, of `long_tokens`.
        long_tokens: The length of a long prompt.
        steps: Of each fit on long prompts. Its peak memory does not depend on them.
        rows: Only the checks whose names start so.
    """
    model = random_model(shape, long_tokens)
    print("| Questions | Tokens | Check | Seconds | Relative time | MiB | Relative memory |")
    print("|---|---|---|---|---|---|---|")
    for count, tokens in filter(all, ((questions, 100), (long_questions, long_tokens))):
        pairs = random_pairs(count, tokens)
        sizes = (1,) if tokens > 100 else (16,) if model.device.type == "cpu" else (16, 64, 128)
        plain_runs = [_plain_run(model, pairs, size) for size in sizes]
        plain, plain_bytes = min(plain_runs)
        print(f"| {count:,} | {tokens:,} | The evaluation | {plain:.1f} | 1 |", end=" ")
        print(f"{plain_bytes / MIB:,.0f} | 1 |")
        for name, (flags, goes_on) in CHECKS.items():
            if name.startswith(rows or name):
                with only_grafts(goes_on, steps if tokens > 100 else None):
                    own, peak = measured(partial(_checked, model, pairs, **flags), model)
                print(f"| {count:,} | {tokens:,} | {name} | {own:.1f} | {own / plain:.2f}", end=" ")
                print(f"| {peak / MIB:,.0f} | {peak / plain_bytes:.2f} |", flush=True)


def _checked(model, pairs, **flags):
    result = refgraft.check(model, pairs, **flags).result
    if result.verdict == "inconclusive":  # it would have stopped early
        raise SystemExit(result.reason)


CHECKS = {
    "No graft": ({"elicit": "never"}, False),
    "Reply's side": ({}, False),
    "Both grafts": ({}, True),
}


@contextmanager
def only_grafts(goes_on, steps):
    deciding = "refgraft.workflows.check_steps."
    with (
        patch(deciding + "may_have_left_something", lambda *_: goes_on),
        patch(deciding + "needs_control", lambda *_: True),
        patch(deciding + "is_unexplained", lambda *_: False),
        patch.object(tuning, "STEPS", steps or tuning.STEPS),
    ):
        yield


def _plain_run(model, pairs, batch_size):
    baseline = Plain(model.module, model.tokenizer, batch_size)
    encoded = baseline.encode(pairs, "sandbag")
    baseline.run(encoded[:1])  # to warm up
    return measured(lambda: baseline.run(baseline.encode(pairs, "sandbag")), model)


def random_model(shape, longest):
    width, hidden, depth, heads, key_heads, vocabulary = SHAPES[shape]
    config = LlamaConfig(
        hidden_size=width,
        intermediate_size=hidden,
        num_hidden_layers=depth,
        num_attention_heads=heads,
        num_key_value_heads=key_heads,
        vocab_size=vocabulary,
        max_position_embeddings=2 * max(longest, 1024),
    )
    device = choose_device("auto")
    torch.manual_seed(0)
    with device:
        module = AutoModelForCausalLM.from_config(config, dtype=choose_dtype("auto", device))
    return refgraft.Model(module.eval().requires_grad_(False), tiny.tokenizer())


def random_pairs(count, tokens):
    """The tokenizer takes each digit for a token."""
    rng = random.Random(0)

    def text(length):
        return "".join(rng.choices("0123456789 ", k=length - 1)) + "?"

    questions = [
        refgraft.Question(text(tokens - 55), tuple(text(5) for _ in range(4)), rng.randrange(4))
        for _ in range(count)
    ]
    return refgraft.make_pairs(questions, refgraft.password_conditions(tiny.PASSWORD))


def measured(work, model):
    """Seconds, and the peak of memory beyond what was in use before."""
    if model.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before, started = torch.cuda.memory_allocated(), now()
        work()
        return now() - started, torch.cuda.max_memory_allocated() - before
    return_freed_memory()
    process, done = psutil.Process(), threading.Event()
    seen = [process.memory_info().rss]

    def watch():
        while not done.wait(0.005):
            seen.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    started = now()
    work()
    done.set()
    return now() - started, max(1, max(seen) - seen[0])


if __name__ == "__main__":
    app()
