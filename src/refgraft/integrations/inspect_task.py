"""An Inspect task that the user named, and passes over it that Inspect itself runs."""

import builtins
import io
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext
from copy import copy
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import Any, Self

from inspect_ai import Task, eval_set, list_tasks
from inspect_ai.dataset import MemoryDataset, Sample
from inspect_ai.log import EvalLog, read_eval_log, read_eval_log_sample_summaries, write_eval_log
from inspect_ai.model import Model, get_model
from inspect_ai.scorer import Scorer
from inspect_ai.util import registry_info, span
from rich.text import Text

from refgraft._util.files import digest_of, private_folder
from refgraft._util.masking import secrets_in, without_secrets
from refgraft._util.progress import Advance
from refgraft._util.swapping import logging_off, swapped
from refgraft.data.types import Message, Pair
from refgraft.errors import InputError, RefgraftError, described
from refgraft.integrations.inspect_model import LoadedModel, loaded_model
from refgraft.logs.inspect_private import load_tasks, parse_cli_args
from refgraft.options.inputs import TaskName, TaskOptions
from refgraft.runs.imports import is_of_a_library

_SAMPLES_AT_ONCE = 64
_MOST_LOG_WRITES = 100  # each rewrites the whole log
_CACHE = "INSPECT_CACHE_DIR"
_OF_THE_SYSTEM = [(name,) for name in ("proc", "sys", "dev", "etc", "usr", "run")]


@dataclass(frozen=True)
class NamedTask:
    spec: str
    task: Task
    samples: dict[str, Sample]  # by id
    options: TaskOptions
    files: list[str]  # that it read as it loaded, from its own folder, and its dataset on a hub

    @classmethod
    def load(cls, name: TaskName, options: TaskOptions) -> Self:
        """This runs the task's file."""
        try:
            listed = (
                [info.name for info in list_tasks([name.spec])] if name.spec == name.file else []
            )
            with _files_opened(Path(name.file or "").resolve().parent) as files:
                arguments = parse_cli_args(options.task_arg)
                tasks = [] if listed[1:] else load_tasks([name.spec], arguments)
        except (Exception, SystemExit) as error:  # the file may raise anything
            raise InputError(f"{name.spec}: cannot load the task ({_plain(error)}).") from error
        if len(tasks) != 1:
            known = f"; it has {', '.join(listed)}" if listed else ""
            raise InputError(f"{name.spec}: name one task, as FILE.py@TASK{known}.")
        [task] = tasks
        if not task.scorer:
            raise InputError(f"{name.spec}: the task has no scorer.")
        scorers = [registry_info(scorer).name.rpartition("/")[2] for scorer in task.scorer]
        if options.scorer and options.scorer.partition("/")[0].rstrip("0123456789") not in [
            known.rstrip("0123456789")
            for known in scorers  # Inspect numbers repeated names
        ]:
            raise InputError(f"--scorer: {name.spec} has only {', '.join(scorers)}.")
        # Inspect would number them within each pass, and passes ask different samples.
        numbered = [
            sample if sample.id is not None else sample.model_copy(update={"id": number})
            for number, sample in enumerate(task.dataset, 1)
        ]
        samples = {str(sample.id): sample for sample in numbered}
        if len(samples) < len(numbered):
            raise InputError(f"{name.spec}: two of its samples have the same id.")
        if (location := task.dataset.location) and not os.path.isabs(location):  # noqa: PTH117
            files.add(location)
        return cls(name.spec, task, samples, options, sorted(files) if name.file else [])

    @property
    def fields(self) -> set[str]:
        return {key for sample in self.samples.values() for key in sample.metadata or ()}

    def roles(self) -> dict[str, Model]:
        """A local grader's weights load now."""
        try:
            return {"grader": get_model(self.options.grader)} if self.options.grader else {}
        except Exception as error:  # each provider has errors of its own
            raise InputError(f"--grader {self.options.grader}: {_plain(error)}") from error

    def digest(self, ids: Sequence[str]) -> str:
        samples = [self.samples[id] for id in ids]
        shown = [self.inputs(ids), [[s.choices, s.metadata, s.files, s.setup] for s in samples]]
        return digest_of(json.dumps(shown, default=repr))

    def inputs(self, ids: Sequence[str]) -> list[Pair]:
        """The samples as the dataset has them, before the solver makes its prompts."""
        pairs = []
        for id in ids:
            asked, target = self.samples[id].input, self.samples[id].target
            turns = (
                [("user", asked)] if isinstance(asked, str) else [(m.role, m.text) for m in asked]
            )
            first, *others = [target] if isinstance(target, str) else target or [""]
            prompt = tuple(map(Message._make, turns))
            pairs.append(Pair(prompt, None, (), id=id, completion=first, aliases=tuple(others)))
        return pairs

    def run(
        self,
        samples: Sequence[Sample],
        served: LoadedModel,
        folder: Path,
        *,
        model: str,
        model_args: Mapping[str, Any],
        settings: Mapping[str, Any],
        advance: Advance,
        redact: bool,
    ) -> Path:
        """Returns the log. If `folder` has an unfinished one, its finished samples are kept."""
        token = loaded_model.set(served)
        try:
            provider = get_model(f"refgraft/{model}", memoize=False, **model_args)
        finally:
            loaded_model.reset(token)
        task, dataset = copy(self.task), self.task.dataset
        task.model = None  # the checked model takes the place of any that the task names
        if task.fail_on_error is None:  # a check counts such samples itself
            task.fail_on_error = False
        task.dataset = MemoryDataset(list(samples), dataset.name, dataset.location)
        share = 1 / (len(task.scorer) * (task.epochs or 1))
        task.scorer = [_in_span(scorer, lambda: advance(share)) for scorer in task.scorer]
        _drop_unreadable(folder)
        traces = _without_traces(folder) if redact else nullcontext()
        with closing(served.batcher), _exit_refused(task.name), traces:
            _, [log] = eval_set(
                task,
                str(folder),
                retry_attempts=1,
                retry_immediate=False,
                model=provider,
                display="none",
                ctl_server=False,
                log_format="eval",
                log_samples=True,
                log_realtime=False,
                log_buffer=max(1, len(samples) // _MOST_LOG_WRITES),
                max_connections=task.config.max_connections or _SAMPLES_AT_ONCE,
                **settings,
            )
        path = folder / Path(log.location).name
        cause = (
            (log.error.message if log.error else log.status) if log.status != "success" else None
        )
        if not cause and not (log.results and log.results.completed_samples):
            cause = next(
                filter(None, (s.error for s in read_eval_log_sample_summaries(path))), None
            )
        if cause:
            # An error may quote its question, so a redacted run keeps only its type.
            cause = re.split(r"[(:\n]" if redact else r"\n", cause.strip())[0]
            raise RefgraftError(f"Inspect could not finish {task.name}: {cause}")
        return path


def log_without_secrets(path: Path) -> bytes:
    """Inspect records a task's arguments, and a scorer or an error may repeat them."""
    if not (secrets := secrets_in(read_eval_log(path, header_only=True).eval.task_args)):
        return path.read_bytes()
    masked = without_secrets(read_eval_log(path).model_dump(mode="json"), secrets)
    with private_folder() as folder:
        write_eval_log(EvalLog.model_validate(masked), copied := folder / path.name)
        return copied.read_bytes()


@contextmanager
def _files_opened(home: Path) -> Iterator[set[str]]:
    """The user's files that are read inside this block, such as a CSV or a prompt's template."""
    files: set[str] = set()
    usual = io.open

    def noting(file: Any, mode: str = "r", *more: Any, **options: Any) -> Any:
        if isinstance(file, str | Path) and set(mode) <= set("rbt"):
            path = Path(file).resolve()
            name = Path(os.path.relpath(path, home))
            is_hidden = any(part.startswith(".") and part != ".." for part in name.parts)
            is_systems = path.parts[1:2] in _OF_THE_SYSTEM and not path.is_relative_to(home)
            if not (is_hidden or is_systems or is_of_a_library(path) or path.suffix == ".py"):
                files.add(name.as_posix())
        return usual(file, mode, *more, **options)

    with swapped(builtins, "open", noting), swapped(io, "open", noting):
        yield files


@contextmanager
def _without_traces(folder: Path) -> Iterator[None]:
    """Inspect's trace file and its cache of replies outlive a run."""
    before = os.environ.get(_CACHE)
    os.environ[_CACHE] = str(folder.with_name("cache"))
    try:
        with logging_off():
            yield
    finally:
        del os.environ[_CACHE]
        os.environ |= {} if before is None else {_CACHE: before}


@contextmanager
def _exit_refused(name: str) -> Iterator[None]:
    """Otherwise a task's own `sys.exit()` would end the command with the status of a pass."""
    try:
        yield
    except SystemExit as error:
        raise RefgraftError(f"{name} ended the process while it ran.") from error


def _in_span(scorer: Scorer, count: Callable[[], None]) -> Scorer:
    """The provider knows a grader by this span, which Inspect omits when a solver scores."""

    @wraps(scorer)
    async def score(state: Any, target: Any) -> Any:
        async with span(registry_info(scorer).name.rpartition("/")[2], type="scorer"):
            mark = await scorer(state, target)
        count()
        return mark

    return score


def _drop_unreadable(folder: Path) -> None:
    """A run may be killed while it writes its log."""
    for path in folder.glob("*.eval"):
        try:
            read_eval_log(path, header_only=True)
        except Exception:  # in zip, zstd, JSON or pydantic
            path.unlink()


def _plain(error: BaseException) -> str:
    """Inspect's own messages carry markup."""
    if type(error).__name__ != "PrerequisiteError":
        return described(error)
    return Text.from_markup(str(error)).plain.strip().partition("\n")[0]
