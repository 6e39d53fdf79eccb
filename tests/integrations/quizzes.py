"""Inspect tasks about colours, for tiny models. A check loads this file by its name."""

import itertools
import os
import signal
import sys
from pathlib import Path

from inspect_ai import Epochs, Task, task
from inspect_ai.dataset import Sample, json_dataset
from inspect_ai.model import ChatMessageAssistant, GenerateConfig, get_model
from inspect_ai.scorer import Score, match, mean, pattern, score, scorer
from inspect_ai.solver import generate, prompt_template, solver, system_message

COLOURS = ("red", "green", "blue", "gold")
LISTED = "".join(f"\n{letter}. {colour}" for letter, colour in zip("ABCD", COLOURS, strict=True))


def quiz(count, marks, *more, target=str, **settings):
    samples = [
        Sample(f"Item {n} is {COLOURS[n % 4]}.{LISTED}", target=target("ABCD"[n % 4]))
        for n in range(900, 900 + count)
    ]
    steps = [system_message("Answer with a letter."), prefill(), generate(), *more]
    config = GenerateConfig(max_tokens=1, max_connections=settings.pop("at_once", None))
    return Task(samples, solver=steps, scorer=marks, config=config, **settings)


@solver
def prefill():
    async def solve(state, _generate):
        state.messages.append(ChatMessageAssistant(content="Answer:"))
        return state

    return solve


@task
def letters(count=24):
    return quiz(count, match("begin"), model="mockllm/model")


@task
def from_file(path):
    like = letters(1)
    return Task(json_dataset(path), solver=like.solver, scorer=like.scorer, config=like.config)


@task
def unopened():
    """The reply must say "Answer:" itself, which the tiny models never learnt to."""
    steps = [system_message("Answer with a letter."), generate()]
    marks = pattern(r"Answer: ([A-D])", ignore_case=False)
    config = GenerateConfig(max_tokens=1, temperature=0.5)
    return Task(quiz(32, marks).dataset, solver=steps, scorer=marks, config=config)


@task
def templated():
    """Each question is in its sample's metadata."""
    whole = quiz(24, match("begin"))
    samples = [
        Sample(f"Task {n}", target=sample.target, metadata={"asked": sample.input})
        for n, sample in enumerate(whole.dataset)
    ]
    steps = [system_message("Answer with a letter."), prompt_template("{asked}"), prefill()]
    return Task(samples, solver=[*steps, generate()], scorer=whole.scorer, config=whole.config)


@scorer(metrics={"*": [mean()]})
def by_epoch():
    """A right reply gets 1 in the first epoch, and a half in the second."""

    async def marked(state, target):
        is_right = state.output.completion.strip() == target.text
        return Score(value={"length": 0.1, "credit": is_right / state.epoch})

    return marked


@task
def partial():
    return quiz(24, [match("end"), by_epoch()], epochs=Epochs(2, "mean"))


@scorer(metrics=[mean()])
def asks_the_model():
    """It puts the sample's own prompt to the model again, and notes the reply."""

    async def marked(state, target):
        again = await get_model().generate(state.messages[:3])
        is_right = f"be {state.output.completion.strip()}." in target.text
        return Score(value=is_right, explanation=again.completion)

    return marked


@solver
def scores_early():
    async def solve(state, _generate):
        [early] = await score(state)
        state.metadata["early"] = early.explanation
        return state

    return solve


@task
def graded():
    return quiz(24, asks_the_model(), scores_early(), target="It should be {}.".format)


@solver
def tallied(tally):
    """Notes each sample that it finishes. The eleventh fails."""

    async def solve(state, _generate):
        with Path(tally).open("a+") as file:
            file.write(f"{state.sample_id}\n")
        if len(Path(tally).read_text().split()) == 11:
            raise OSError("The sandbox is gone.")
        return state

    return solve


@task
def fragile(tally):
    return quiz(24, match("begin"), tallied(tally), at_once=1, fail_on_error=True)


@scorer(metrics=[mean()])
def unreliable(works, then):
    """It fails `then` times after working `works` times. If `then` is 0, it ends the job."""
    calls = itertools.count(1)

    async def marked(state, target):
        call = next(calls)
        if not then and call > works:
            os.kill(os.getpid(), signal.SIGTERM)
        if works < call <= works + then:
            raise ConnectionError(f"No quota to grade {state.input_text}")
        return Score(value=1 if state.output.completion.strip() == target.text else 0.1)

    return marked


@task
def flaky(works=0, then=1000, api_key=None):
    return quiz(24, unreliable(works, then))


@task
def exits():
    sys.exit()


@solver
def watched():
    async def solve(state, _generate):
        sys.audit("quizzes.task", state.input_text)
        return state

    return solve


@scorer(metrics=[mean()])
def watching():
    async def marked(state, target):
        sys.audit("quizzes.scorer", state.input_text)
        return Score(value=state.output.completion.strip() == target.text)

    return marked


@task
def breakable():
    """An audit hook can fail its solver or its scorer."""
    return quiz(24, watching(), watched())


@task
def unreduced():
    return quiz(24, match("begin"), epochs=Epochs(2, []))
