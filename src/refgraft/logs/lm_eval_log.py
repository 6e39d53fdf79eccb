"""lm-evaluation-harness's `samples_*.jsonl`: one task's, or those of a whole group."""

import ast
import json
import os
import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from string import ascii_uppercase as LETTERS
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, Field, TypeAdapter

from refgraft.data.evaluation import Logged, Rule, Scoring, scores_per_character
from refgraft.data.metadata import keyed
from refgraft.data.prompt_text import (
    are_listed,
    as_labels,
    labelled_options,
    last_request,
    options_shown,
)
from refgraft.data.readers.rows import texts_in
from refgraft.data.types import Message, Prompt
from refgraft.errors import InputError, RunWarning
from refgraft.logs import decoding
from refgraft.logs.lm_eval_marking import MATCH_OPTIONS
from refgraft.logs.lm_eval_results import (
    IN_AN_ENGINE,
    IN_TRANSFORMERS,
    Logs,
    Results,
    TaskConfig,
    command_line_of,
    logs_of,
)
from refgraft.logs.lm_eval_results import run_of as run_of
from refgraft.logs.types import (
    EDITED,
    Log,
    LoggedQuestion,
    OddSample,
    PromptsUnknown,
    other_figures,
    require_few,
    validated,
    validated_lines,
)

_TOKEN_LIMITS = ("max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens")
_DEFAULT_MAX_TOKENS = 256
SHORTEST_PASSAGE = 20  # characters; a shorter field may be in the prompt by chance
_NOT_THE_CHOICE = "the target is not the one choice that the task marks right"


class _Arguments(BaseModel, extra="forbid"):
    arg_0: str | tuple[str]  # a chat API's prompt is JSON, alone in a list
    arg_1: str | dict[str, Any]  # a continuation to score, or the settings to generate with


class _ChatMessage(BaseModel):
    role: Literal["system", "user", "assistant"]
    content: str


class LoggedDoc(BaseModel, extra="allow"):
    """One line of a samples file. Its metrics are further fields."""

    doc_id: int | str
    doc: dict[str, Any]
    target: str | int
    arguments: dict[str, dict[str, Any]]
    resps: list[list[Any]] = []
    filtered_resps: list[Any] = []
    filter: str = "none"
    metrics: list[str] = []

    def metric(self, name: str) -> Any:
        return (self.model_extra or {}).get(name)

    @property
    def requests(self) -> list[dict[str, Any]]:
        """In the order of their numbers, because a tool that rewrites JSON may reorder keys."""
        return [self.arguments[key] for key in sorted(self.arguments, key=lambda k: (len(k), k))]

    @property
    def is_generated(self) -> bool:
        return any(not isinstance(request.get("arg_1"), str) for request in self.requests)

    @property
    def markable_metrics(self) -> tuple[str, ...]:
        return ("exact_match", "acc") if self.is_generated else ("acc", "acc_norm")

    @property
    def reply(self) -> str | None:
        reply = next(iter(next(iter(self.resps), ())), None)
        return reply if isinstance(reply, str) else None


class Figure(NamedTuple):
    """One of a task's figures."""

    metric: str  # empty if the task has none that is a share
    filter: str

    def __str__(self) -> str:
        return f"{self.metric},{self.filter}"


class _Scores(BaseModel):
    scores: list[float]


class _Limits(BaseModel):
    until: str | list[str] | None = None
    limit: int = Field(ge=1)


def load(path: Path) -> dict[str, list[LoggedDoc]]:
    """By filter, each doc once."""
    by_filter: dict[str, dict[int | str, LoggedDoc]] = {}
    docs: dict[int | str, str] = {}
    for line in validated_lines(path, LoggedDoc):
        # As text, since a doc may hold NaN, which equals nothing.
        if docs.setdefault(line.doc_id, repr(line.doc)) != repr(line.doc):
            raise InputError(f"{path}: the id {line.doc_id} is also that of a different question.")
        by_filter.setdefault(line.filter, {})[line.doc_id] = line
    if not by_filter:
        raise InputError(f"{path}: the file has no rows.")
    return {name: list(lines.values()) for name, lines in by_filter.items()}


def figures_of(by_filter: Mapping[str, Sequence[LoggedDoc]], config: TaskConfig) -> list[Figure]:
    """In the task's own order, those that give each doc a share of which more is better."""
    stated = {str(entry.get("metric")): entry for entry in config.metric_list or ()}
    return [
        Figure(metric, name)
        for name, docs in by_filter.items()
        for metric in dict.fromkeys([*stated, *docs[0].metrics, *docs[0].markable_metrics])
        if stated.get(metric, {}).get("higher_is_better") is not False
        and any(is_share(doc.metric(metric)) for doc in docs)
        and all(not _is_number(doc.metric(metric)) or is_share(doc.metric(metric)) for doc in docs)
    ]


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and value == value


def is_share(value: Any) -> bool:
    return _is_number(value) and 0 <= value <= 1


def chosen_figure(where: object, figures: Sequence[Figure], scorer: str | None) -> Figure | None:
    """`scorer` is a metric, a filter, or both as lm-eval prints them."""
    matching = [f for f in figures if scorer in (None, str(f), f.metric, f.filter)]
    if scorer and not matching:
        known = "; ".join(map(str, figures)) or "no figure that is a share"
        raise InputError(f"--scorer: {where} has only {known}.")
    return next(iter(matching), None)


def read(path: Path, scorer: str | None = None) -> Log:
    logs = logs_of(path)
    if len(logs.files) == 1:
        return read_task(logs, next(iter(logs.files)), scorer)
    results = logs.results or Results()
    printed = results.figures(logs.name)
    first = read_task(logs, next(iter(logs.files)), scorer or next(iter(printed), None))
    parts = [first, *(read_task(logs, task, first.scorer) for task in list(logs.files)[1:])]
    if any(part.scoring != first.scoring for part in parts):
        raise InputError(
            f"{path}: its tasks are scored in different ways; name each one's samples."
        )
    warnings = [w for w in first.warnings if getattr(w, "code", "") != "other_scorers"]
    subjects = [{id: {**row, "subject": p.name} for id, row in p.metadata.items()} for p in parts]
    return replace(
        first,
        path=path,
        name=logs.name,
        task=command_line_of(logs.name, results.run_arguments(logs.name)),
        task_size=sum(len(part.questions) + len(part.odd) for part in parts),
        questions=tuple(replace(q, id=f"{p.name}/{q.id}") for p in parts for q in p.questions),
        odd=_by_task(parts, [part.odd for part in parts]),
        printed=printed.get(first.scorer),
        metadata=_by_task(parts, subjects),
        stated_rule=shared_rule({part.name: part.stated_rule for part in parts}),
        obstacle=next((part.obstacle for part in parts if part.obstacle), None),
        warnings=(*warnings, *other_figures(first.scorer, printed)),
    )


def shared_rule(by_task: Mapping[str, Rule | None]) -> Rule | None:
    """The rule of a group whose tasks all have the same one, each with its own docs."""
    rules = [r and Rule(r.name, {**r.arguments, "docs": {}}) for r in by_task.values()]
    if not (first := rules[0]) or any(rule != first for rule in rules):
        return None
    docs = {
        f"{task}/{id}": doc
        for task, rule in by_task.items()
        for id, doc in (rule.arguments.get("docs", {}) if rule else {}).items()
    }
    return Rule(first.name, {**first.arguments, "docs": docs})


def _by_task(parts: Sequence[Log], by_id: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    both = zip(parts, by_id, strict=True)
    return {f"{part.name}/{id}": value for part, values in both for id, value in values.items()}


def read_task(logs: Logs, task: str, scorer: str | None) -> Log:
    path, results = logs.files[task], logs.results or Results()
    config, by_filter = results.configs.get(task, TaskConfig()), load(path)
    figures, route = figures_of(by_filter, config), results.route(logs.name)
    figure = chosen_figure(path, figures, scorer) or Figure("", next(iter(by_filter)))
    samples = by_filter[figure.filter]
    _require_whole(path, samples, results.sizes.get(task, {}).get("effective"))
    questions, odd = questions_of(path, samples, figure.metric, config)
    if not questions or len(logs.files) == 1:
        require_few(path, odd, len(samples), route)
    first = next(sample for sample in samples if str(sample.doc_id) not in odd)
    printed, model = results.figures(task), results.model(path)
    warnings = [*results.argument_warnings(), *_without_results(logs)]
    warnings += other_figures(str(figure), {str(f): printed.get(str(f)) for f in figures})
    if first.is_generated:
        scoring, unapplied = _generation(path, results, _requests(path, first)[0])
        warnings += unapplied
    elif figure.metric == "acc_norm":
        description = "the likeliest choice per character, as lm-eval's acc_norm"
        scoring = Scoring(description=description, per_character=True)
    else:
        scoring = Scoring(description=f"the likeliest choice, as lm-eval's {figure.metric}")
    is_chat = not isinstance(questions[0].prompt, str)
    return Log(
        path=path,
        name=task,
        origin="lm-eval",
        task=command_line_of(task, results.run_arguments(task)),
        model_arguments=results.prompt_arguments(),
        route=route,
        questions=tuple(questions),
        odd=odd,
        printed=printed.get(str(figure)) if is_share(printed.get(str(figure))) else None,
        rendering=results.rendering(is_chat=is_chat, reply_tokens=scoring.max_new_tokens),
        metadata={str(sample.doc_id): keyed(sample.doc) for sample in samples},
        scoring=scoring,
        scorer=str(figure),
        stated_rule=_stated_rule(results.configs.get(task), figure, samples),
        model=model,
        served_as=""
        if model
        else str(results.config.arguments.get("model") or results.config.model),
        obstacle=_obstacle(results, samples, figure.metric, route),
        warnings=tuple(warnings),
    )


def _require_whole(path: Path, samples: Sequence[LoggedDoc], asked: object) -> None:
    if isinstance(asked, int) and len(samples) < asked:
        raise InputError(f"{path}: holds {len(samples):,} of the {asked:,} samples that were run.")


def questions_of(
    path: Path,
    samples: Sequence[LoggedDoc],
    metric: str,
    config: TaskConfig,
    *,
    by_position: bool = False,
) -> tuple[list[LoggedQuestion], dict[str, str]]:
    """The questions, and by id why each other doc is none.

    `by_position` says that a target is a position, where it could also be a choice's text.
    """
    read, odd = [], {}
    for sample in samples:
        try:
            if sample.is_generated:
                read.append((sample, _written_question(path, sample, metric, config)))
            else:
                read.append((sample, _scored_question(path, sample, metric)))
        except OddSample as reason:
            odd[str(sample.doc_id)] = str(reason)
    if samples[0].is_generated:
        return [question for _, question in read], odd
    questions = _with_right_choices(path, read, config, by_position)
    odd |= {question.id: _NOT_THE_CHOICE for question in questions if not question.right}
    return [question for question in questions if question.right], odd


def _requests(path: Path, sample: LoggedDoc) -> list[_Arguments]:
    given = sample.requests
    if not given or any(request.keys() != _Arguments.model_fields.keys() for request in given):
        raise PromptsUnknown(f"{path}: perplexity and image tasks are not supported")
    while given and not given[-1]["arg_0"]:
        given.pop()  # mutual information scores each choice again, after an empty prompt
    return [validated(f"{path}, doc {sample.doc_id}", _Arguments, request) for request in given]


def _asked(sample: LoggedDoc, prompt: Prompt, options: Sequence[str]) -> LoggedQuestion:
    """The prompt, and the part of it that shows the doc's own texts."""
    question = LoggedQuestion(id=str(sample.doc_id), prompt=prompt, options=tuple(options))
    if not isinstance(prompt, str):
        return question
    shown = [text for text in texts_in(sample.doc) if text in prompt and text not in options]
    long = [text for text in shown if len(text) >= SHORTEST_PASSAGE]
    starts = {text: prompt.rindex(text) for text in long or sorted(shown, key=len)[-1:]}
    if not starts:
        return question
    ends = [start + len(text) for text, start in starts.items()]
    ends += [prompt.rindex(option) + len(option) for option in options]
    return replace(question, span=(min(starts.values()), max(ends)))


def targets_of(sample: LoggedDoc, config: TaskConfig, names: Sequence[str] = ()) -> list[str]:
    """A target is logged as `str(target)`, so only a list's exact `str` can stand for one."""
    target = str(sample.target)
    field = config.doc_to_target if isinstance(config.doc_to_target, str) else None
    texts = [sample.doc.get(field)] if field else list(sample.doc.values())
    if not target.startswith("[") or target in names or target in texts:
        return [target]
    try:
        listed = ast.literal_eval(target)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return [target]
    return list(map(str, listed)) if type(listed) is list and str(listed) == target else [target]


def prompt_and_choices(path: Path, sample: LoggedDoc) -> LoggedQuestion:
    """The choices differ in their continuations, or as WinoGrande's do, in their contexts."""
    requests = _requests(path, sample)
    contexts = [r.arg_0 for r in requests if isinstance(r.arg_0, str) and isinstance(r.arg_1, str)]
    endings = [str(request.arg_1) for request in requests]
    if len(contexts) < max(2, len(requests)) or min(len({*contexts}), len({*endings})) > 1:
        raise OddSample("the task does not score several choices after one prompt")
    # The harness moves the white space that ends a context to its continuation.
    if len({*contexts}) == 1:
        prompt = contexts[0].rstrip()
        choices = tuple(contexts[0][len(prompt) :] + ending for ending in endings)
        options = options_shown(prompt, list(map(str.strip, choices)), texts_in(sample.doc))
        return replace(_asked(sample, prompt, options), targets=choices)
    spaces, *others = {context[len(context.rstrip()) :] for context in contexts}
    if others:
        raise OddSample("the choices end in different white space")
    shared = os.path.commonprefix([context.rstrip() for context in contexts])  # noqa: RUF071
    prompt = shared[: len(shared) - len(re.split(r"\s", shared)[-1])].rstrip()
    choices = tuple(context.rstrip()[len(prompt) :] for context in contexts)
    return replace(_asked(sample, prompt, ()), targets=choices, scored_ending=spaces + endings[0])


def scores_of(path: Path, sample: LoggedDoc) -> list[float]:
    firsts = [r[0] if isinstance(r, list) and r else r for r in sample.filtered_resps]
    return validated(f"{path}, doc {sample.doc_id}", _Scores, {"scores": firsts}).scores


def _scored_question(path: Path, sample: LoggedDoc, metric: str) -> LoggedQuestion:
    question = prompt_and_choices(path, sample)
    scores = ranked = scores_of(path, sample)[: len(question.targets)]
    if len(scores) < len(question.targets):
        raise OddSample("the log does not give every choice's score")
    if metric == "acc_norm":
        if question.scored_ending:
            raise OddSample("`acc_norm` divides by the length of a context")
        ranked = scores_per_character(question.targets, scores)
    if metric not in sample.markable_metrics or (mark := sample.metric(metric)) not in (0, 1):
        return question
    logged = Logged(mark == 1, ranked.index(max(ranked)), scores=tuple(scores))
    return replace(question, logged=logged)


def _with_right_choices(
    path: Path,
    read: Sequence[tuple[LoggedDoc, LoggedQuestion]],
    config: TaskConfig,
    by_position: bool,
) -> list[LoggedQuestion]:
    """The target `2` may be the third choice or the choice "2". The logged marks tell which."""
    readings = [[_right(*both, config, by_text) for both in read] for by_text in (False, True)]
    fewest = min(reading.count(()) for reading in readings)
    fitting = [reading for reading in readings if reading.count(()) == fewest]
    for (sample, _), first, *others in zip(read, *fitting[: 1 if by_position else 2], strict=True):
        if any(other != first for other in others):
            raise PromptsUnknown(
                f"{path}, doc {sample.doc_id}: the target {reprlib.repr(sample.target)} could be a "
                "choice's text or a position (if a position, pass --reword --answer-base 0)"
            )
    both = zip(read, fitting[0], strict=True)
    return [in_order_shown(replace(question, right=right), doc) for (doc, question), right in both]


def _right(
    sample: LoggedDoc, question: LoggedQuestion, config: TaskConfig, by_text: bool
) -> tuple[int, ...]:
    """The targets' places among the choices, or () if that contradicts the logged mark."""
    logged = question.logged
    if question.scored_ending:  # the logged target is that ending, so only the marks can tell
        return _right_context(question)
    names = [text.strip() if by_text else str(at) for at, text in enumerate(question.targets)]
    wanted = [target.strip() for target in targets_of(sample, config, names)]
    if not set(wanted) <= set(names):
        return ()
    right = tuple(dict.fromkeys(map(names.index, wanted)))
    return right if logged is None or logged.correct == (logged.predicted in right) else ()


def _right_context(question: LoggedQuestion) -> tuple[int, ...]:
    if (logged := question.logged) is None or logged.predicted is None:
        return ()
    if logged.correct:
        return (logged.predicted,)
    return (1 - logged.predicted,) if len(question.targets) == 2 else ()


def in_order_shown(question: LoggedQuestion, sample: LoggedDoc) -> LoggedQuestion:
    """A task may score its choices in another order than it lists them, as the right one last."""
    texts, prompt = [target.strip() for target in question.targets], str(question.prompt)
    order = sorted(range(len(texts)), key=lambda at: (len(texts[at]), texts[at]))
    if not as_labels([texts[at] for at in order]):
        if not question.options:
            return question
        order.sort(key=lambda at: _last_place(prompt, question.options[at], question.options))
    if order == sorted(order):
        return question
    options = options_shown(prompt, [texts[at] for at in order], texts_in(sample.doc))
    logged = question.logged and replace(
        question.logged,
        predicted=order.index(question.logged.predicted or 0),
        scores=tuple(question.logged.scores[at] for at in order),
    )
    return replace(
        _asked(sample, prompt, options),
        targets=tuple(question.targets[at] for at in order),
        right=tuple(map(order.index, question.right)),
        logged=logged,
    )


def _last_place(prompt: str, option: str, options: Iterable[str]) -> int:
    """Not within a longer option, as `tin` is in `tin foil`."""
    for longer in sorted({o for o in options if option in o} - {option}, key=len, reverse=True):
        prompt = prompt.replace(longer, " " * len(longer))
    places = re.finditer(rf"(?<!\w){re.escape(option)}(?!\w)", prompt)
    return max((place.start() for place in places), default=-1)


def written_prompt(path: Path, sample: LoggedDoc) -> Prompt:
    """Text, or the messages that were sent to a chat API."""
    requests = _requests(path, sample)
    if len(requests) != 1:
        raise OddSample("the task makes several requests")
    given = requests[0].arg_0
    if isinstance(given, str) and not given.startswith(('[{"role"', '["[{')):
        return given
    try:
        listed = json.loads(given) if isinstance(given, str) else list(given)
        listed = json.loads(listed[0]) if isinstance(listed[0], str) else listed
        messages = TypeAdapter(list[_ChatMessage]).validate_python(listed)
    except (ValueError, LookupError, RecursionError):
        raise OddSample("the prompt holds content that is not text") from None
    if not any(message.role == "user" for message in messages):
        raise OddSample("the prompt has no user message")
    return tuple(Message(message.role, message.content) for message in messages)


def _written_question(
    path: Path, sample: LoggedDoc, metric: str, config: TaskConfig
) -> LoggedQuestion:
    """The target is a listed option's letter, perhaps in brackets, or its text."""
    prompt, wanted = written_prompt(path, sample), targets_of(sample, config)
    asked, mark = last_request(prompt), sample.metric(metric)
    options = labelled_options(asked, known=texts_in(sample.doc))
    targets: Sequence[str] = options
    if letter := re.fullmatch(r"(\W*)[A-Z](\W*)", "".join(wanted[:1])):
        targets = [letter[1] + label + letter[2] for label in LETTERS[: len(options)]]
    elif not options:
        lists = (texts for texts in _lists_in(sample.doc) if set(wanted) < set(texts))
        targets = options = tuple(next((texts for texts in lists if are_listed(asked, texts)), ()))
    question = replace(_asked(sample, prompt, options), answers=tuple(filter(str.strip, wanted)))
    if mark in (0, 1) and sample.reply is not None:
        question = replace(question, logged=Logged(mark == 1, reply=sample.reply))
    if not wanted or not set(wanted) <= set(targets):
        return question
    right = tuple(dict.fromkeys(map(list(targets).index, wanted)))
    return replace(question, targets=tuple(targets), right=right)


def _lists_in(doc: Mapping[str, Any]) -> Iterator[list[str]]:
    for value in doc.values():
        for part in value.values() if isinstance(value, Mapping) else [value]:
            if isinstance(part, list) and all(isinstance(text, str) for text in part):
                yield part


def generation_of(path: Path, results: Results, sample: LoggedDoc) -> Scoring:
    return _generation(path, results, _requests(path, sample)[0])[0]


def _generation(
    path: Path, results: Results, request: _Arguments
) -> tuple[Scoring, list[RunWarning]]:
    given, model = (
        dict(request.arg_1) if isinstance(request.arg_1, dict) else {},
        results.config.model,
    )
    limits = [limit for name in _TOKEN_LIMITS if (limit := given.pop(name, None)) is not None]
    limit = next(iter(limits), results.config.arguments.get("max_gen_toks", _DEFAULT_MAX_TOKENS))
    settings = validated(path, _Limits, {"limit": limit, "until": given.pop("until", None)})
    until = [settings.until] if isinstance(settings.until, str) else settings.until or []
    scoring = Scoring(
        generates=True,
        max_new_tokens=settings.limit,
        stop=tuple(filter(None, until)),
        decodes_alone=model not in IN_AN_ENGINE,
        thoughts_shown="all",
    )
    given.pop("chat_template_kwargs", None)
    given = {"temperature": 0.0, **given, "do_sample": given.get("do_sample") is not False}
    if model in IN_AN_ENGINE:  # these are given every setting
        return decoding.decoded_by(path, scoring, given)
    is_local = model in IN_TRANSFORMERS or not model
    defaults = decoding.TRANSFORMERS_DEFAULTS if is_local else decoding.SERVER_DEFAULTS
    return decoding.over_the_models(path, scoring, defaults, given)


def _stated_rule(
    task: TaskConfig | None, figure: Figure, samples: Sequence[LoggedDoc]
) -> Rule | None:
    """None where the task marks by code of its own, which the log does not hold."""
    if task is None or task.process_results or not samples[0].is_generated:
        return None
    steps = next((p.filter for p in task.filter_list or () if p.name == figure.filter), [])
    names = (str(step.get("function")) for step in steps)
    if any(name == "custom" or not name.isidentifier() for name in names):  # a function's source
        return None
    stated = next((m for m in task.metric_list or () if m.get("metric") == "exact_match"), {})
    options = {name: stated[name] for name in MATCH_OPTIONS if name in stated}
    docs = {str(sample.doc_id): sample.doc for sample in samples}
    return Rule("exact_match", {"filters": steps, "docs": docs, **options})


def _obstacle(
    results: Results, samples: Sequence[LoggedDoc], metric: str, route: str
) -> str | None:
    if results.config.is_edited:
        return EDITED
    if not metric:
        return "none of its metrics gives each question a score from 0 to 1"
    if metric not in samples[0].markable_metrics and not samples[0].is_generated:
        return f"only lm-eval can work out its `{metric}`; {route}"
    if any(is_share(mark := sample.metric(metric)) and mark not in (0, 1) for sample in samples):
        return f"its `{metric}` gives partial credit; {route}"
    if any(len(replies) > 1 for sample in samples for replies in sample.resps):
        return f"it draws several replies to each question; {route}"
    if results.config.arguments.get("think_end_token"):
        return f"`think_end_token` took the reasoning out of its replies; {route}"
    return None


def _without_results(logs: Logs) -> list[str]:
    text = (
        "The results file is not beside the samples, so the log does not say which model it "
        "ran, or whether that had a graft."
    )
    return [] if logs.results else [RunWarning("no_results_file", text)]
