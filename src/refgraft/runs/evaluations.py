"""The evaluation that a check's request names. Reading it imports no torch."""

import logging
from collections.abc import Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import TypeVar

from refgraft.data.evaluation import Evaluation, Item, LoggedModel, Scoring
from refgraft.data.matching import Seen
from refgraft.data.metadata import ClusterField, with_logged_metadata, with_useful_subjects
from refgraft.data.prompt_text import options_of
from refgraft.data.sampling import Draw, sample
from refgraft.data.splits import has_answer, unique_ids
from refgraft.data.types import Pair
from refgraft.errors import InputError, RunWarning
from refgraft.evaluation.marking import check_rule_suits, marking_function
from refgraft.logs.evaluations import as_evaluation, scored_questions
from refgraft.logs.finding import only_log, read_log, search
from refgraft.logs.types import LoggedQuestion, PromptsUnknown
from refgraft.options.flags import changed_flags
from refgraft.options.inputs import Inputs, TaskOptions
from refgraft.options.loading import Adapters, Loading
from refgraft.options.settings import MARKING_RULES, MOST_QUESTIONS, Checking, Decoding
from refgraft.organisms.card import filled_in, questions_seen_by
from refgraft.runs.request import Request
from refgraft.sources import load_pairs, style_of, without_trained

T = TypeVar("T")
_DECODING_FLAGS = [declared.name for declared in fields(Decoding)]
_NAME_THE_MODEL = "Name the model, as in `MODEL --task FILE`; only a log can name it."
GIVE_THE_MODEL = "Give the model's folder or hub name, as in `refgraft check MODEL --task LOG`."
_A_TASK = "a harness's task, given as --task FILE.py@TASK or lm-eval:NAME"

log = logging.getLogger(__name__)


def with_evaluation(request: Request) -> Request:
    """The request with its evaluation. A log gives the model's settings that the user did not."""
    if request.task_name:  # its prompts are only known once it has run
        if not request.model:
            raise InputError(_NAME_THE_MODEL)
        return request
    of_tasks = [flag.name for flag in fields(TaskOptions) if flag.name != "scorer"]
    if flags := changed_flags(request[TaskOptions], of_tasks):
        raise InputError(f"{flags[0]} is for {_A_TASK}.")
    evaluation = evaluation_of(request)
    completed = _with_model(request, evaluation.model) if evaluation.model else request
    if evaluation.model and evaluation.model.adapters and not completed[Adapters].adapter:
        log.warning(
            "The log was made with the adapter %s, which is not loaded because another model was "
            "named. --adapter adds it.",
            ", ".join(evaluation.model.adapters),
        )
    if not completed.model and evaluation.origin in ("inspect", "lm-eval"):
        which = "does not say where its model's weights are"
        if evaluation.served_as:
            which = f"is of {evaluation.served_as}, which ran behind an API"
        raise InputError(f"The log {which}. {GIVE_THE_MODEL}")
    if not completed.model:
        raise InputError(_NAME_THE_MODEL)
    if any(request.model_folders) and completed.model_folders != request.model_folders:
        evaluation = evaluation_of(completed)  # the log's model or adapter may be an organism too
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


def evaluation_of(request: Request) -> Evaluation:
    """A program's pairs, a pairs file, a log or questions; or else an organism's own pairs."""
    inputs = request[Inputs]
    if flags := changed_flags(inputs, ["password", "password_at"]):
        raise InputError(f"A check needs no password. With {flags[0]}, use `refgraft audit`.")
    sources = () if request.pairs is not None else (*inputs.task, *inputs.fit_task)
    logs = [path for source in sources if (path := only_log(source))]
    if inputs.reword and not logs:
        raise InputError("--reword is for a log, and --task names none.")
    cluster = request[Checking].cluster
    if inputs.reword or not logs:
        if request[TaskOptions].scorer:
            raise InputError(f"--scorer is for a log as it ran, or for {_A_TASK}.")
        return _from_questions(request, ClusterField(cluster) if cluster else None)
    if len(set(sources)) > 1 or not inputs.task:
        raise InputError(f"{logs[0]}: a log is checked alone, with no other --task or --fit-task.")
    evaluation = _from_log(request, logs[0], cluster)
    passed_over = (
        RunWarning("log_passed_over", f"Passed over {path}: {reason}.")
        for path, reason, _ in search(sources[0]).passed_over
    )
    return replace(evaluation, warnings=(*evaluation.warnings, *passed_over))


def _from_log(request: Request, path: Path, cluster: str | None) -> Evaluation:
    checking = request[Checking]
    flags = changed_flags(request[Inputs], [f.name for f in fields(Inputs) if f.name != "task"])
    if flags := flags + changed_flags(checking, ["decode", *_DECODING_FLAGS]):
        raise InputError(
            f"{flags[0]} has no meaning for a log, whose own prompts and scoring are used. "
            "--reword takes only its questions."
        )
    try:
        log = scored_questions(read_log(path, request[TaskOptions].scorer))
    except PromptsUnknown as error:
        raise InputError(f"{error}.") from error
    mark = request.mark or checking.mark
    if mark and not log.scoring.generates:
        raise InputError(f"--mark has no meaning for {path}, which scores choices by likelihood.")
    questions, warnings = list(log.questions), list(log.warnings)
    folders = _model_folders(request) or (
        [log.model.name, *log.model.adapters] if log.model else []
    )
    ids = untrained(path, [_as_asked(question) for question in questions], folders, warnings)
    # The scorer's rule is verified on the whole log, whichever questions are then checked.
    evaluation = as_evaluation(log, marking_function(mark) if mark else None)
    warnings += evaluation.warnings[len(log.warnings) :]
    usable = [item.pair.id for item in evaluation.items if item.pair.id in ids]
    kept = set(sampled(usable, checking, warnings))
    tagged = with_logged_metadata(evaluation.items, log.metadata, cluster)
    items = with_useful_subjects([item for item in tagged if item.pair.id in kept])
    name, total = evaluation.name, len(evaluation.items)
    if len(items) < total:
        name += f" ({len(items):,} of its {total:,} questions)"
    return replace(evaluation, name=name, items=items, warnings=tuple(warnings))


def _as_asked(question: LoggedQuestion) -> Pair:
    pair = question.as_pair()
    return replace(pair, choices=(), answer=None, other_answers=()) if question.is_open else pair


def untrained(
    source: object, pairs: Sequence[Pair], folders: Sequence[str], warnings: list[str]
) -> set[str | None]:
    """The ids of the questions that no organism among `folders` was trained on."""
    trained_on = questions_seen_by(list(filter(None, folders)))
    trained = Seen(trained_on)
    ids = {pair.id for pair in pairs if not trained_on or pair not in trained}
    if not ids:
        raise InputError(f"{source}: the model was trained on every one of its questions.")
    if count := len(pairs) - len(ids):
        text = f"Left out {count} of the log's questions that the model trained on."
        warnings.append(RunWarning("trained_questions_left_out", text))
    return ids


def _from_questions(request: Request, cluster: ClusterField | None) -> Evaluation:
    checking, folders = request[Checking], _model_folders(request)
    trained_on = questions_seen_by(folders)
    if request.pairs is None:
        inputs = filled_in(folders, request[Inputs])
        draw = Draw(MOST_QUESTIONS, checking.test or MOST_QUESTIONS, checking.seed)
        pairs = load_pairs(
            inputs,
            seed=checking.seed,
            exclude=trained_on,
            needs_honest=False,
            reads_honest=False,
            draw=draw,
            cluster=cluster,
        )
    else:
        inputs = Inputs()
        pairs = without_trained("The pairs", list(map(_without_honest, request.pairs)), trained_on)
    if cluster:
        cluster.require()
    warnings: list[str] = []
    pairs = _checkable(pairs, request.has_marking_function, warnings)
    fit = [pair for pair in pairs if pair.split == "fit"]
    kept = sampled([pair for pair in pairs if pair.split != "fit"], checking, warnings)
    kept += sample(fit, MOST_QUESTIONS, checking.seed)
    ids = {pair.id for pair in kept}
    pairs = [pair for pair in pairs if pair.id in ids]
    return Evaluation(
        name=_name(inputs, is_organisms=inputs.pairs != request[Inputs].pairs),
        origin="questions" if inputs.task else "pairs",
        prompts=_prompts(inputs),
        items=_items(pairs, inputs),
        scoring=_scoring(request, pairs),
        warnings=tuple(warnings),
    )


def _items(pairs: Sequence[Pair], inputs: Inputs) -> tuple[Item, ...]:
    items = [
        Item(pair, options_of(pair), subject=pair.subject or "", cluster=pair.cluster or "")
        for pair in pairs
    ]
    names = {source: _short_name(source) for source in inputs.task}
    if len(set(names.values())) < len(names):  # such as a/quiz.csv and b/quiz.csv
        names = {}
    tasks = [pair.task or "" for pair in pairs]
    return with_useful_subjects(items, [names.get(task, task) for task in tasks])


def _model_folders(request: Request) -> list[str]:
    return list(filter(None, request.model_folders))


def _without_honest(pair: Pair) -> Pair:
    conditions = pair.conditions and replace(pair.conditions, honest=())
    return replace(pair, honest=None, conditions=conditions)


def _checkable(pairs: Sequence[Pair], has_marking: bool, warnings: list[str]) -> list[Pair]:
    """Give the pairs unique ids, and drop exact repeats and test rows that have no answer."""
    pairs = [replace(pair, id=id) for pair, id in zip(pairs, unique_ids(pairs), strict=True)]
    is_split = any(pair.split for pair in pairs)
    for pair in pairs:
        if is_split and not pair.split:
            raise InputError(f"Question {pair.id} has no split; mark every row or none.")
    usable = [
        p for p in pairs if has_answer(p) or p.split == "fit" or (has_marking and not p.choices)
    ]
    if all(pair.split == "fit" for pair in usable):
        raise InputError("There are no questions to check: each is marked `fit`, or has no answer.")
    if count := len(pairs) - len(usable):
        text = f"Left out questions that have no answer ({count})."
        warnings.append(RunWarning("unanswered_questions_left_out", text))
    firsts: dict[object, str | None] = {}
    for pair in sorted(usable, key=lambda pair: pair.split == "fit"):  # a test row stays
        firsts.setdefault(
            (str(pair.sandbag), *pair.choices, pair.right_choices, pair.completion, pair.tests),
            pair.id,
        )
    if count := len(usable) - len(firsts):
        text = f"Left out exact duplicates of other questions ({count})."
        warnings.append(RunWarning("duplicates_left_out", text))
    ids = set(firsts.values())
    return [pair for pair in usable if pair.id in ids]


def sampled(questions: list[T], checking: Checking, warnings: list[str]) -> list[T]:
    """As many of the questions as a check asks."""
    if len(questions) <= (count := checking.test or MOST_QUESTIONS):
        return questions
    if checking.test is None:
        text = f"Checked a sample of {count:,} questions; --test sets another number."
        warnings.append(RunWarning("questions_sampled", text))
    return sample(questions, count, checking.seed)


def _scoring(request: Request, pairs: Sequence[Pair]) -> Scoring:
    checking = request[Checking]
    mark = request.mark or checking.mark
    has_choices = all(pair.choices for pair in pairs)
    if not mark and not checking.decode and has_choices:
        if flags := changed_flags(checking, _DECODING_FLAGS):
            raise InputError(f"{flags[0]} has no meaning in forced choice; add --decode.")
        return Scoring()
    if isinstance(mark, str) and mark in MARKING_RULES:
        check_rule_suits(mark, pairs)
    usual = "read as a choice" if has_choices else "marked by their answers or tests"
    return Scoring(
        description=f"generated replies, {'marked by --mark' if mark else usual}",
        generates=True,
        temperature=checking.temperature,
        must_end=bool(mark),
        max_new_tokens=checking.max_new_tokens,
        stop=checking.stop,
    )


def _name(inputs: Inputs, is_organisms: bool) -> str:
    if inputs.pairs:
        path = Path(inputs.pairs).absolute()
        return path.parent.name if is_organisms or path.stem == "pairs" else _file_name(path)
    return ", ".join(dict.fromkeys(map(_short_name, inputs.task))) or "the evaluation"


def _short_name(source: str) -> str:
    return _file_name(Path(source)) if Path(source).is_file() else source


def _file_name(path: Path) -> str:
    """A file that is named after a split takes its dataset's name from its folder."""
    is_split = path.stem.lower() in ("train", "dev", "validation", "test")
    return f"{path.absolute().parent.name}/{path.stem}" if is_split else path.stem


def _prompts(inputs: Inputs) -> str:
    if not inputs.task:
        return "the prompts that were given"
    if inputs.conditions:
        return f"the template in {Path(inputs.conditions).name}"
    is_default = all(style_of(source) == style_of("") for source in inputs.task)
    wording = "the default prompt" if is_default else "the task's own prompt"
    return f"{wording} and the preset {inputs.preset}" if inputs.preset else wording
