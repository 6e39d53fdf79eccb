"""The command lines that a finished check suggests."""

import shlex
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path

from refgraft.engine.sources import Source
from refgraft.options.flags import Flags, spelled
from refgraft.options.inputs import Inputs, TaskOptions
from refgraft.options.loading import Adapters, Loading
from refgraft.options.settings import Checking
from refgraft.results.check import CheckResult, NextStep
from refgraft.runs.manifest import LOGS
from refgraft.runs.request import Request


def next_step(request: Request, result: CheckResult) -> NextStep | None:
    """None for a program, which has no command to go on from."""
    evaluation, verdict, elicited = request.evaluation, result.verdict, bool(result.elicitation)
    if not (evaluation and request.out and isinstance(request.model, Source)):
        return None
    if request.task_name and (elicited or verdict == "inconclusive"):
        if request[Checking].redact:  # it keeps no logs
            return None
        words = ["inspect", "view", "--log-dir", str(request.out / LOGS)]
        return NextStep(purpose="To read each pass's transcripts", command=shlex.join(words))
    if verdict == "inconclusive":
        purpose = "To see the prompts that were asked"
        words = ["check", *_subject(request), *_words(request[Checking]), "--dry-run"]
    elif verdict == "understated" and result.layers and _harness_can_run(request):
        purpose = "To run the evaluation itself with the graft"
        if evaluation.origin == "lm-eval":  # its log does not say where the task was defined
            purpose += " (a task of your own needs its --include_path too)"
        return NextStep(purpose=purpose, command=shlex.join(_in_harness(request)))
    elif result.elicitation and "fine-tuning" in result.elicitation.folds[0].tried:
        return None
    elif elicited:
        purpose = "To see what fine-tuning reaches on the same questions"
        words = ["compare", *_subject(request), "--blind", "--methods", "fine-tuning"]
        words += ["--out", f"{request.out}-compared"]
    else:
        purpose = "To try a graft as well"
        checking = request.changing(Checking, elicit="always")[Checking]
        words = ["check", *_subject(request), *_words(checking), "--out", f"{request.out}-grafted"]
    return NextStep(purpose=purpose, command=shlex.join(["refgraft", *words]))


def check_command(request: Request, out: Path) -> str:
    """The command that runs this one check, with only the flags that decide its result."""
    groups = sorted(request.flags, key=lambda group: not isinstance(group, Inputs))
    words = [*filter(None, [str(request.model)]), *(w for group in groups for w in _words(group))]
    return shlex.join(["refgraft", "check", *words, "--out", str(out)])


def is_same_command(first: str, second: str) -> bool:
    """Releases write a check's flags in different orders."""

    def by_flag(command: str) -> list[list[str]]:
        flags: list[list[str]] = [[]]
        for word in shlex.split(command):
            if word.startswith("--"):
                flags.append([])
            flags[-1].append(word)
        return sorted(flags, key=lambda words: words[0])

    return by_flag(first) == by_flag(second)


def _subject(request: Request) -> list[str]:
    """The model and the questions."""
    groups = (Adapters, Inputs, Loading, TaskOptions)
    return [request.model_name, *(word for group in groups for word in _words(request[group]))]


def _harness_can_run(request: Request) -> bool:
    """lm-eval's model arguments cannot hold a list of adapters."""
    origin = request.evaluation and request.evaluation.origin
    return origin == "inspect" or (origin == "lm-eval" and len(request[Adapters].adapter) <= 1)


def _in_harness(request: Request) -> list[str]:
    evaluation, loading = request.evaluation, request[Loading]
    assert evaluation is not None
    adapters = request[Adapters].adapter
    arguments = {
        "adapter": ",".join(adapters),
        "revision": loading.revision,
        "dtype": loading.dtype != "auto" and loading.dtype,
        "graft": request.out,
    }
    given = [f"{name}={value}" for name, value in arguments.items() if value]
    task = evaluation.task
    if evaluation.origin == "inspect":
        flags = (word for argument in given for word in ("-M", argument))
        return ["inspect", "eval", *task, "--model", f"refgraft/{request.model_name}", *flags]
    listed = ",".join([f"pretrained={request.model_name}", *given])
    return ["refgraft-lm-eval", "--model", "refgraft", "--model_args", listed, "--tasks", *task]


def _words(group: Flags) -> Iterator[str]:
    """The flags that differ from their defaults."""
    for declared in fields(group):
        flag, value = spelled(declared.name), getattr(group, declared.name)
        if value == declared.default:
            continue
        if declared.name == "layers":  # the one list that is not given by repeating its flag
            value = ",".join(map(str, value))
        for item in map(str, value if isinstance(value, tuple) else [value]):
            if value is True:
                yield flag
            else:
                yield from [f"{flag}={item}"] if item.startswith("-") else [flag, item]
