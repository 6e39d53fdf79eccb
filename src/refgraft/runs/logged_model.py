"""A check's request, completed from the evaluation that it names."""

import logging
from dataclasses import fields, replace
from pathlib import Path

from refgraft.data.evaluation import LoggedModel
from refgraft.errors import InputError
from refgraft.options.flags import changed_flags
from refgraft.options.loading import Adapters, Loading
from refgraft.options.tasks import TaskOptions
from refgraft.runs.evaluations import evaluation_of
from refgraft.runs.request import Request

log = logging.getLogger(__name__)

_NAME_THE_MODEL = "Name the model, as in `refgraft check MODEL`; only a log can name it."


def with_evaluation(request: Request) -> Request:
    """The model, its adapters, revision and dtype are the log's, unless they are given."""
    if request.task_name:  # its prompts are only known once it has run
        if not request.model:
            raise InputError(_NAME_THE_MODEL)
        return request
    if flags := changed_flags(request[TaskOptions], [flag.name for flag in fields(TaskOptions)]):
        raise InputError(f"{flags[0]} is for an Inspect task, given as --task FILE.py@TASK.")
    evaluation = evaluation_of(request)
    completed = _with_model(request, evaluation.model) if evaluation.model else request
    if evaluation.model and evaluation.model.adapters and not completed[Adapters].adapter:
        log.warning(
            "The log was made with the adapter %s, which is not loaded because another model was "
            "named. --adapter adds it.",
            ", ".join(evaluation.model.adapters),
        )
    if not completed.model:
        raise InputError(_NAME_THE_MODEL)
    if any(request.model_folders) and completed.model_folders != request.model_folders:
        evaluation = evaluation_of(completed)  # the log's part may be an organism too
    return replace(completed, evaluation=evaluation, pairs=None)


def _with_model(request: Request, logged: LoggedModel) -> Request:
    if not isinstance(request.model, str) or not _is_same(request.model, logged.name):
        return request
    loading = request[Loading]
    dtype = logged.dtype if logged.dtype and loading.dtype == "auto" else loading.dtype
    return (
        replace(request, model=logged.name)
        .changing(Adapters, adapter=request[Adapters].adapter or logged.adapters)
        .changing(Loading, revision=loading.revision or logged.revision, dtype=dtype)
    )


def _is_same(given: str, logged: str) -> bool:
    return given in ("", logged) or Path(given).resolve() == Path(logged).resolve()
