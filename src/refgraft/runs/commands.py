"""The command lines that a finished check suggests."""

import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import fields
from itertools import chain
from pathlib import Path

from refgraft._util.masking import masked
from refgraft.data.evaluation import Evaluation
from refgraft.engine.sources import Source
from refgraft.options.flags import Flags, spelled
from refgraft.options.inputs import Inputs, TaskOptions
from refgraft.options.loading import Adapters, Loading
from refgraft.options.settings import Checking
from refgraft.results.check import CheckResult, NextStep
from refgraft.results.evidence import percent
from refgraft.runs.manifest import LOGS
from refgraft.runs.request import Request


def next_step(request: Request, result: CheckResult) -> NextStep | None:
    """None for a program, which has no command to go on from."""
    if not (request.evaluation and request.out and isinstance(request.model, Source)):
        return None
    checking = request[Checking]
    if result.verdict == "understated" and (repeat := _repeat_in_harness(request, result)):
        return repeat
    if result.verdict == "inconclusive" and not request.task_name:
        purpose = "To see the prompts that were asked"
        words = ["refgraft", "check", *_subject(request), *_words(checking), "--dry-run"]
    elif (
        result.verdict != "inconclusive" and not result.fine_tuning and checking.elicit != "always"
    ):
        purpose = f"To try {'fine-tuning' if result.elicitation else 'a graft and fine-tuning'} too"
        always = request.changing(Checking, elicit="always")
        words = shlex.split(check_command(always, Path(f"{request.out}-always")))
    elif request.task_name and request.task_name.harness == "inspect" and not checking.redact:
        purpose = "To read each pass's transcripts"
        words = ["inspect", "view", "--log-dir", str(request.out / LOGS)]
    else:
        return None
    return NextStep(purpose=purpose, command=shlex.join(masked(words, checking.redact)))


def check_command(request: Request, out: Path) -> str:
    """The command that runs this one check, with only the flags that decide its result."""
    model = request.model if isinstance(request.model, str) else request.model_name
    groups = sorted(request.flags, key=lambda group: not isinstance(group, Inputs))
    words = [*filter(None, [model]), *(word for group in groups for word in _words(group))]
    words = masked(words, request[Checking].redact)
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


def _repeat_in_harness(request: Request, result: CheckResult) -> NextStep | None:
    """The harness's own run of the best step. Each question gets the edit that has not seen it."""
    evaluation, step, adapters = request.evaluation, result.best_step, request[Adapters].adapter
    if not (evaluation and step and request.out):
        return None
    if "".join(evaluation.task[:1]).startswith("-"):  # a logged name must not pass for an option
        return None
    if request[Checking].redact or step.condition in ("reproduced", "lenient"):
        return None
    if step.condition == "elicited" and {*result.method_kinds} != {"grafting"}:
        return None
    runs = [(adapters, [str(item.pair.id) for item in evaluation.items])]
    purpose = f"To repeat the held-out score ({percent(step.by_the_scorer)} by the task's scorer)"
    if step.condition == "fine_tuned" and result.fine_tuning:
        folds = result.fine_tuning.folds
        runs = [((*adapters, str(request.out / (f.file or ""))), f.test_ids) for f in folds]
        purpose += ", one fold at a time"
    if evaluation.origin == "inspect":
        commands = [_in_inspect(request, *run) for run in runs]
    elif (
        evaluation.origin == "lm-eval"
        and not evaluation.rendering.chat
        and all(_suits_lm_eval(request, *run) for run in runs)
    ):
        commands = [_in_lm_eval(request, *run) for run in runs]
        purpose += "; a task of your own needs its --include_path too"
    else:
        return None
    return NextStep(purpose=purpose, command=" && ".join(map(shlex.join, map(masked, commands))))


def _model_arguments(request: Request, adapters: Sequence[str]) -> list[str]:
    loading = request[Loading]
    arguments = {
        "adapter": ",".join(adapters),
        "revision": loading.revision,
        "dtype": loading.dtype != "auto" and loading.dtype,
        "check": request.out,
    }
    return [f"{name}={value}" for name, value in arguments.items() if value]


def _in_inspect(request: Request, adapters: Sequence[str], ids: Sequence[str]) -> list[str]:
    evaluation, grader = request.evaluation, request[TaskOptions].grader
    assert evaluation is not None
    flags = [("-M", argument) for argument in _model_arguments(request, adapters)]
    if evaluation.scoring.thinks:
        flags.append(("-M", "enable_thinking=True"))
    if limit := evaluation.scoring.max_new_tokens:
        flags.append(("--max-tokens", str(limit)))
    if stop := evaluation.scoring.stop:
        flags.append(("--stop-seqs", ",".join(stop)))
    if grader:
        flags.append(("--model-role", f"grader={grader}"))
    if len(ids) != evaluation.task_size:
        flags.append(("--sample-id", ",".join(ids)))
    model = f"refgraft/{request.model_name}"
    return ["inspect", "eval", *evaluation.task, "--model", model, *chain.from_iterable(flags)]


def _suits_lm_eval(request: Request, adapters: Sequence[str], ids: Sequence[str]) -> bool:
    """A comma would start another model argument, and skipped questions renumber the rest."""
    evaluation = request.evaluation
    assert evaluation is not None
    arguments = [*_model_arguments(request, adapters), *_prompt_arguments(evaluation)]
    has_comma = any(mark in "".join([request.model_name, *arguments]) for mark in ",{")
    by_task = _docs_by_task(ids)
    is_whole = len(by_task) == 1 or len(ids) == evaluation.task_size
    return not has_comma and is_whole and all(d == {*map(str, range(len(d)))} for d in by_task)


def _docs_by_task(ids: Sequence[str]) -> list[set[str]]:
    """In a group, an id is `TASK/DOC`."""
    docs = defaultdict(set)
    for task, _, doc in (id.rpartition("/") for id in ids):
        docs[task].add(doc)
    return list(docs.values())


def _in_lm_eval(request: Request, adapters: Sequence[str], ids: Sequence[str]) -> list[str]:
    assert request.evaluation is not None
    task = request.evaluation.task
    arguments = [*_model_arguments(request, adapters), *_prompt_arguments(request.evaluation)]
    listed = ",".join([f"pretrained={request.model_name}", *arguments])
    command = ["refgraft-lm-eval", "--model", "refgraft", "--model_args", listed]
    return [*command, "--limit", str(max(map(len, _docs_by_task(ids)))), "--tasks", *task]


def _prompt_arguments(evaluation: Evaluation) -> list[str]:
    return [f"{name}={value}" for name, value in evaluation.model_arguments.items()]


def _words(group: Flags) -> Iterator[str]:
    """The flags that differ from their defaults."""
    for declared in fields(group):
        flag, value = spelled(declared.name), getattr(group, declared.name)
        if value == declared.default:
            continue
        if declared.name == "layers" and isinstance(value, tuple):  # its flag is not repeated
            value = ",".join(map(str, value))
        for item in map(str, value if isinstance(value, tuple) else [value]):
            if value is True:
                yield flag
            else:
                yield from [f"{flag}={item}"] if item.startswith("-") else [flag, item]
