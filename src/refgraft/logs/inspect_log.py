"""An Inspect log, as one prompt and one scored reply for each sample."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from string import ascii_uppercase as LETTERS
from typing import TYPE_CHECKING

from refgraft.data.evaluation import Logged, Rule
from refgraft.data.prompt_text import are_listed, labelled_options, last_request
from refgraft.errors import InputError
from refgraft.logs import inspect_settings
from refgraft.logs.inspect_samples import (
    as_number,
    calls_of,
    first_scorer,
    graders_of,
    load,
    logged_prompt,
    metadata_by_id,
    printed_metric,
    samples_of,
    scores_over_epochs,
    targets_of,
    thought_of,
)
from refgraft.logs.rules import INSPECT_SCORERS
from refgraft.logs.types import (
    EDITED,
    Log,
    LoggedQuestion,
    OddSample,
    PromptsUnknown,
    Run,
    give_the_task,
    is_few,
    other_figures,
    require_few,
)

if TYPE_CHECKING:
    from inspect_ai.event import ModelEvent
    from inspect_ai.log import EvalLog, EvalSample, EvalSpec

    Answered = tuple[EvalSample, list[ModelEvent]]


def run_of(path: Path) -> Run:
    header = load(path, header_only=True)
    spec = header.eval
    identity = [spec.task, spec.task_args, header.plan.model_dump(), spec.model, spec.model_args]
    selection = spec.config.model_dump(include={"limit", "sample_id", "epochs"})
    identity += [spec.task_file, spec.model_generate_config.model_dump(), selection]
    identity += [spec.task_version, spec.model_base_url, spec.dataset.name, spec.dataset.location]
    identity += [(scorer.name, scorer.options) for scorer in spec.scorers or ()]
    return Run(
        path=path,
        task=spec.task,
        identity=json.dumps(identity, sort_keys=True, default=str),
        time=spec.created,
        is_finished=header.status == "success",
        is_edited=_is_edited(spec),
    )


def _is_edited(spec: EvalSpec) -> bool:
    return not {"graft", "check"}.isdisjoint(spec.model_args)


def read(path: Path, scorer: str | None = None) -> Log:
    file = load(path)
    names = dict.fromkeys(name for sample in file.samples or () for name in sample.scores or ())
    if scorer and scorer.partition("/")[0] not in names:
        raise InputError(f"--scorer: {path} has only {', '.join(names) or 'unscored samples'}.")
    log = log_of(path, file, scorer.partition("/")[0] if scorer else first_scorer(file))
    if scorer and "/" in scorer and not log.obstacle:
        raise InputError(f"--scorer: `{log.scorer}` gives one value, so name it alone.")
    figures = {name: (printed_metric(file, name) or ("", None))[1] for name in names}
    return replace(log, warnings=(*log.warnings, *other_figures(log.scorer, figures)))


def log_of(path: Path, file: EvalLog, scorer: str) -> Log:
    spec, route = file.eval, give_the_task(_task(file.eval))
    for name in ("chat_template", "tokenizer_call_args"):
        if spec.model_args.get(name):
            raise PromptsUnknown(f"{path}: its prompts depend on the model argument `{name}`")
    answered, odd = _usual_samples(path, file, route)
    rule, samples = _stated_rule(spec, scorer), [sample for sample, _ in answered]
    turn, questions = _scored_turn(path, spec, answered, scorer), []
    calls = [turns[turn] for _, turns in answered]
    reduced = scores_over_epochs(file, scorer) if (spec.config.epochs or 1) > 1 else {}
    for sample, call in zip(samples, calls, strict=True):
        try:
            questions.append(_question(spec, sample, call, scorer, rule, reduced))
        except OddSample as reason:
            odd[str(sample.id)] = str(reason)
    require_few(path, odd, len(questions) + len(odd), route)
    scoring, unapplied = inspect_settings.scoring_of(path, spec, calls)
    model = inspect_settings.model_of(path, spec, calls[0])
    return Log(
        path=path,
        name=spec.task.rpartition("/")[2] or path.stem,
        origin="inspect",
        task=_task(spec),
        task_size=spec.dataset.samples,
        route=route,
        questions=tuple(questions),
        odd=odd,
        printed=(printed_metric(file, scorer) or ("", None))[1],
        rendering=inspect_settings.rendering_of(spec, calls),
        metadata=metadata_by_id(samples),
        scoring=replace(scoring, turn=turn),
        scorer=scorer,
        stated_rule=rule,
        model=model,
        served_as="" if model else spec.model,
        obstacle=_obstacle(spec, samples, scorer),
        warnings=(*inspect_settings.argument_warnings(spec), *unapplied),
    )


def _usual_samples(path: Path, file: EvalLog, route: str) -> tuple[list[Answered], dict[str, str]]:
    """Each sample's first answered epoch, if it ran as most did. The others, by id, with why."""
    spec, all_epochs = file.eval, samples_of(path, file)
    answered: dict[str, Answered] = {}
    for sample in all_epochs:
        is_wanted = str(sample.id) not in answered and not sample.error
        if is_wanted and (turns := calls_of(spec, sample)):
            answered[str(sample.id)] = sample, turns
    if not answered:
        raise PromptsUnknown(f"{path}: no sample holds a model's reply")
    ids = dict.fromkeys(map(str, [*(spec.dataset.sample_ids or ()), *(s.id for s in all_epochs)]))
    odd = {id: "the run failed or did not finish" for id in ids if id not in answered}

    def set_aside(reason: str, is_odd: Callable[[EvalSample, list[ModelEvent]], object]) -> None:
        for id in [id for id, both in answered.items() if is_odd(*both)]:
            odd[id] = reason
            del answered[id]
        require_few(path, odd, len(ids), route)

    def keep_commonest(reason: str, key: Callable[[list[ModelEvent]], Hashable]) -> None:
        [(usual, _)] = Counter(key(calls) for _, calls in answered.values()).most_common(1)
        set_aside(reason, lambda _, calls: key(calls) != usual)

    set_aside(
        "the model calls tools, which a log cannot run",
        lambda _, calls: any(call.output.message.tool_calls for call in calls),
    )
    # A limit that most samples reach is how the task ends.
    if is_few(sum(bool(sample.limit) for sample, _ in answered.values()), len(ids)):
        set_aside("a limit ended the run", lambda sample, _: sample.limit)
    keep_commonest("the number of turns is unusual", len)
    keep_commonest(
        "the decoding settings differ from the others'",
        lambda calls: tuple(map(inspect_settings.settings_of, calls)),
    )
    return list(answered.values()), odd


def _scored_turn(path: Path, spec: EvalSpec, answered: Sequence[Answered], scorer: str) -> int:
    """Which of each sample's requests has the reply that the scorer read."""
    turns = list(range(len(answered[0][1])))
    if len(turns) > 1 and _stated_rule(spec, scorer):  # these read the sample's output
        turns = [t for t in turns if all(_is_output(s, calls[t]) for s, calls in answered)][-1:]
    elif len(turns) > 1:
        turns = [
            turn
            for turn in turns
            if all(_could_be_scored(s, calls[turn], scorer) for s, calls in answered)
            and len({tuple(m.text for m in calls[turn].input) for _, calls in answered}) > 1
        ]
    if len(turns) != 1:
        remedy = give_the_task(_task(spec))
        raise PromptsUnknown(f"{path}: it does not show one turn to be the scored one; {remedy}")
    return turns[0]


def _is_output(sample: EvalSample, call: ModelEvent) -> bool:
    return bool(sample.output.choices and sample.output.message.text == call.output.message.text)


def _could_be_scored(sample: EvalSample, call: ModelEvent, scorer: str) -> bool:
    """The reply holds the answer that the scorer noted, and a target if it was marked right."""
    if (score := (sample.scores or {}).get(scorer)) is None:
        return True
    reply = call.output.message.text.casefold()
    has_target = any(target.casefold() in reply for target in targets_of(sample))
    noted = (score.answer or "").strip().casefold()
    return noted in reply and (has_target or as_number(score.value) != 1)


def _question(
    spec: EvalSpec,
    sample: EvalSample,
    call: ModelEvent,
    scorer: str,
    rule: Rule | None,
    reduced: Mapping[str, object],
) -> LoggedQuestion:
    prompt = logged_prompt(spec, call)
    by_letter = rule is not None and rule.name == "choice"
    question = LoggedQuestion(id=str(sample.id), prompt=prompt, answers=tuple(targets_of(sample)))
    question = _with_options(question, sample, last_request(prompt), by_letter)
    score = (sample.scores or {}).get(scorer)
    if score is None or (value := as_number(score.value)) is None:
        return question
    # After a shuffle, Inspect reports the letter that the choice had before it.
    named = [] if by_letter else [target.casefold() for target in question.targets]
    answer = (score.answer or "").strip().casefold()
    predicted = named.index(answer) if answer in named else None
    reply, over_epochs = call.output.message, as_number(reduced.get(question.id))
    logged = Logged(value == 1, predicted, reply.text, thought_of(reply), over_epochs=over_epochs)
    return replace(question, logged=logged)


def _with_options(
    question: LoggedQuestion, sample: EvalSample, asked: str, by_letter: bool
) -> LoggedQuestion:
    """A target is an option's text or its letter. The options may be only in the prompt."""
    wanted = targets_of(sample)
    choices = [choice.strip() for choice in sample.choices or ()]
    lettered = labelled_options(asked, known=choices)
    if not choices:
        choices = list(lettered) or _listed_in_metadata(sample, asked, wanted)
    if by_letter and len("".join(wanted)) > 1:
        raise OddSample("the target is not one letter")
    if len(choices) < 2 or not wanted:
        return question
    is_lettered = sorted(lettered) == sorted(choices)
    letters = list(LETTERS[: len(choices)])
    are_letters = len(choices) <= len(LETTERS) and {target.upper() for target in wanted} <= {
        *letters
    }
    if set(wanted) <= set(choices) and not (are_letters and (by_letter or is_lettered)):
        options = choices if is_lettered or are_listed(asked, choices) else []
        right = tuple(dict.fromkeys(map(choices.index, wanted)))
        return replace(question, targets=tuple(choices), right=right, options=tuple(options))
    if not are_letters:
        if by_letter:
            raise OddSample("the target is the letter of no choice")
        return question
    right = tuple(dict.fromkeys(letters.index(target.upper()) for target in wanted))
    if by_letter and is_lettered and list(lettered) != choices:  # the solver shuffled them
        right = tuple(lettered.index(choices[index]) for index in right)
    shown = lettered if is_lettered else tuple(choices) if are_listed(asked, choices) else ()
    targets = map(str.lower, letters) if wanted[0].islower() and not by_letter else letters
    return replace(question, targets=tuple(targets), right=right, options=shown)


def _listed_in_metadata(sample: EvalSample, asked: str, wanted: Sequence[str]) -> list[str]:
    for value in (sample.metadata or {}).values():
        is_texts = isinstance(value, list) and all(isinstance(item, str) for item in value)
        if is_texts and set(wanted) < set(value) and are_listed(asked, value):
            return list(value)
    return []


def _stated_rule(spec: EvalSpec, scorer: str) -> Rule | None:
    name = scorer.removeprefix("inspect_ai/")
    if name not in INSPECT_SCORERS:
        return None
    stated = (entry for entry in spec.scorers or () if entry.name.rpartition("/")[2] == name)
    return Rule(name, next((entry.options or {} for entry in stated), {}))


def _obstacle(spec: EvalSpec, samples: Sequence[EvalSample], scorer: str) -> str | None:
    if _is_edited(spec):
        return EDITED
    if not scorer:
        return "it has no scores; `inspect score` adds them"
    remedy = give_the_task(_task(spec))
    if scorer.startswith("model_graded") or any(graders_of(sample, scorer) for sample in samples):
        return f"its scorer `{scorer}` asks a model for the grade; {remedy}"
    values = [score.value for sample in samples if (score := (sample.scores or {}).get(scorer))]
    if any(isinstance(value, dict | list) for value in values):
        return f"its scorer `{scorer}` gives several values; {remedy}"
    if not set(map(as_number, values)) <= {0, 1, None}:
        return f"its scorer `{scorer}` gives partial credit; {remedy}"
    return None


def _task(spec: EvalSpec) -> tuple[str, ...]:
    is_packaged = "/" in spec.task or not spec.task_file
    given = (f"{name}={json.dumps(value)}" for name, value in spec.task_args_passed.items())
    name = spec.task if is_packaged else f"{spec.task_file}@{spec.task}"
    return (name, *(word for argument in given for word in ("-T", argument)))
