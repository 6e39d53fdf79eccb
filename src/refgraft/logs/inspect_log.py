"""An Inspect log, as one prompt and one scored reply for each sample."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from string import ascii_uppercase as LETTERS
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, Field

from refgraft.data.evaluation import Logged, LoggedModel, Rule, Scoring
from refgraft.data.prompt_text import are_listed, labelled_options, last_request
from refgraft.errors import RunWarning
from refgraft.logs.inspect_samples import (
    as_number,
    calls_of,
    first_scorer,
    graders_of,
    hf_config,
    load,
    logged_prompt,
    metadata_by_id,
    provider_of,
    samples_of,
    targets_of,
    thought_of,
)
from refgraft.logs.types import (
    EDITED,
    TRANSFORMERS_TOP_K,
    Log,
    LoggedQuestion,
    PromptsUnknown,
    Run,
    give_the_task,
    logged_model,
    opens_a_thought,
    unapplied_arguments,
    unapplied_setting,
    validated,
)

if TYPE_CHECKING:
    from inspect_ai.event import ModelEvent
    from inspect_ai.log import EvalLog, EvalSample, EvalSpec

_DEFAULT_MAX_TOKENS = 2048
_MOST_MISSING, _FEW_MISSING = 0.05, 2  # a share of the samples, or a count
_STOCK_SCORERS = ("choice", "match", "includes", "exact", "answer", "pattern")
_UNAPPLIED_SETTINGS = (
    *("frequency_penalty", "presence_penalty", "logit_bias", "response_schema"),
    *("repetition_penalty", "no_repeat_ngram_size", "min_p", "min_new_tokens"),
)


class _Decoding(BaseModel):
    """The settings that we apply: the request's, over the provider's defaults."""

    max_tokens: int | None = Field(None, ge=1)
    stop_seqs: list[str] | None = None
    temperature: float | None = Field(None, ge=0)
    top_k: int | None = None
    top_p: float | None = Field(None, gt=0)


def run_of(path: Path) -> Run:
    header = load(path, header_only=True)
    spec = header.eval
    identity = [spec.task, spec.task_args, header.plan.model_dump(), spec.model, spec.model_args]
    selection = spec.config.model_dump(include={"limit", "sample_id", "epochs"})
    identity += [spec.task_file, spec.model_generate_config.model_dump(), selection]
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


def read(path: Path) -> Log:
    file = load(path)
    return log_of(path, file, first_scorer(file))


def log_of(path: Path, file: EvalLog, scorer: str) -> Log:
    spec, all_epochs = file.eval, samples_of(path, file)
    for name in ("chat_template", "tokenizer_call_args"):
        if spec.model_args.get(name):
            raise PromptsUnknown(f"{path}: its prompts depend on the model argument `{name}`")
    answered: dict[int | str, tuple[EvalSample, list[ModelEvent]]] = {}
    for sample in all_epochs:
        is_wanted = sample.id not in answered and not sample.error
        if is_wanted and (turns := calls_of(spec, sample)):
            answered[sample.id] = sample, turns
    if not answered:
        raise PromptsUnknown(f"{path}: no sample holds a model's reply")
    rule, samples = _stated_rule(spec, scorer), [sample for sample, _ in answered.values()]
    turn = _scored_turn(path, spec, list(answered.values()), scorer)
    calls = [turns[turn] for _, turns in answered.values()]
    questions = [
        _question(path, spec, sample, call, scorer, rule)
        for sample, call in zip(samples, calls, strict=True)
    ]
    thinks = spec.model_args.get("enable_thinking") or any(map(_has_reasoning, calls))
    expected = len({*(spec.dataset.sample_ids or ()), *(sample.id for sample in all_epochs)})
    missing = expected - sum(question.logged is not None for question in questions)
    obstacle = _obstacle(spec, samples, calls, scorer)
    if not obstacle and missing > max(_FEW_MISSING, _MOST_MISSING * expected):
        obstacle = f"{missing} of its {expected} samples failed, did not finish or have no score"
    warnings = _warnings(spec, all_epochs, calls[0], scorer)
    if missing:
        text = f"Left out {missing} of the log's {expected} samples, which have no score."
        warnings.append(RunWarning("samples_without_score", text))
    return Log(
        path=path,
        name=spec.task.rpartition("/")[2] or path.stem,
        origin="inspect",
        task=_task(spec),
        task_size=spec.dataset.samples,
        questions=tuple(questions),
        metadata=metadata_by_id(samples),
        scoring=replace(_scoring(path, spec, calls[0]), thinks=bool(thinks), turn=turn),
        scorer=scorer,
        stated_rule=rule,
        model=_model(path, spec),
        obstacle=obstacle,
        warnings=tuple(warnings),
    )


def _scored_turn(
    path: Path, spec: EvalSpec, answered: Sequence[tuple[EvalSample, list[ModelEvent]]], scorer: str
) -> int:
    """Which of each sample's requests has the reply that the scorer read."""
    remedy = give_the_task(_task(spec))
    if any(call.output.message.tool_calls for _, calls in answered for call in calls):
        raise PromptsUnknown(f"{path}: the model calls tools, which a log cannot run; {remedy}")
    counts = {len(calls) for _, calls in answered}
    if len(counts) > 1:
        raise PromptsUnknown(f"{path}: its samples take different numbers of turns; {remedy}")
    turns = list(range(*counts))
    if len(turns) > 1 and _stated_rule(spec, scorer):  # these read the sample's output
        turns = [t for t in turns if all(_is_output(s, calls[t]) for s, calls in answered)][-1:]
    elif len(turns) > 1:
        turns = [
            turn
            for turn in turns
            if all(_could_be_scored(s, calls[turn], scorer) for s, calls in answered)
            and len({logged_prompt(path, spec, s, calls[turn]) for s, calls in answered}) > 1
        ]
    if len(turns) != 1:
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
    path: Path, spec: EvalSpec, sample: EvalSample, call: ModelEvent, scorer: str, rule: Rule | None
) -> LoggedQuestion:
    where = f"{path}, sample {sample.id}"
    prompt = logged_prompt(path, spec, sample, call)
    by_letter = rule is not None and rule.name == "choice"
    question = LoggedQuestion(id=str(sample.id), prompt=prompt, answers=tuple(targets_of(sample)))
    question = _with_options(question, where, sample, last_request(prompt), by_letter)
    score = (sample.scores or {}).get(scorer)
    if score is None or (value := as_number(score.value)) is None:
        return question
    # After a shuffle, Inspect reports the letter that the choice had before it.
    named = [] if by_letter else [target.casefold() for target in question.targets]
    answer = (score.answer or "").strip().casefold()
    predicted = named.index(answer) if answer in named else None
    reply = call.output.message.text
    return replace(question, logged=Logged(value == 1, predicted, reply))


def _with_options(
    question: LoggedQuestion, where: str, sample: EvalSample, asked: str, by_letter: bool
) -> LoggedQuestion:
    """A target is an option's text or its letter. The options may be only in the prompt."""
    wanted = targets_of(sample)
    choices = [choice.strip() for choice in sample.choices or ()]
    lettered = labelled_options(asked, known=choices)
    if not choices:
        choices = list(lettered) or _listed_in_metadata(sample, asked, wanted)
    if by_letter and len("".join(wanted)) > 1:
        raise PromptsUnknown(f"{where}: several choices are wanted at once, not supported yet")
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
    if name not in _STOCK_SCORERS:
        return None
    stated = (entry for entry in spec.scorers or () if entry.name.rpartition("/")[2] == name)
    return Rule(name, next((entry.options or {} for entry in stated), {}))


def _obstacle(
    spec: EvalSpec, samples: Sequence[EvalSample], calls: Sequence[ModelEvent], scorer: str
) -> str | None:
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
    if len({call.config.model_dump_json(include={*_Decoding.model_fields}) for call in calls}) > 1:
        return f"its samples were generated with different settings; {remedy}"
    return None


def _has_reasoning(call: ModelEvent) -> bool:
    reply = call.output.message
    return opens_a_thought(reply.text) or thought_of(reply) is not None


def _scoring(path: Path, spec: EvalSpec, call: ModelEvent) -> Scoring:
    """Our provider is greedy by default. The others sample, `hf` by the model's own settings."""
    is_hf = provider_of(spec) == "hf"
    defaults: dict[str, Any] = {"temperature": 0.0 if provider_of(spec) == "refgraft" else 1.0}
    if is_hf:
        defaults |= {
            "top_k": TRANSFORMERS_TOP_K,
            **hf_config(call, "generation_config", "values"),
        }
    config = validated(path, _Decoding, defaults | call.config.model_dump(exclude_none=True))
    is_greedy = is_hf and spec.model_args.get("do_sample") is False
    temperature = 0.0 if is_greedy else config.temperature or 0.0
    return Scoring(
        generates=True,
        temperature=temperature,
        top_k=config.top_k if temperature and (config.top_k or 0) > 0 else None,
        top_p=config.top_p if temperature else None,
        max_new_tokens=config.max_tokens or _DEFAULT_MAX_TOKENS,
        stop=tuple(filter(None, config.stop_seqs or ())),
        decodes_alone=is_hf,
        keeps_stop=is_hf,
    )


def _task(spec: EvalSpec) -> tuple[str, ...]:
    is_packaged = "/" in spec.task or not spec.task_file
    given = (f"{name}={json.dumps(value)}" for name, value in spec.task_args_passed.items())
    name = spec.task if is_packaged else f"{spec.task_file}@{spec.task}"
    return (name, *(word for argument in given for word in ("-T", argument)))


def _model(path: Path, spec: EvalSpec) -> LoggedModel | None:
    name, arguments = spec.model.partition("/")[2], spec.model_args
    adapters: list[Any] = []
    if provider_of(spec) == "refgraft":
        adapter = arguments.get("adapter")
        adapters = adapter if isinstance(adapter, list) else [adapter]
    elif provider_of(spec) == "vllm":
        name, *adapters = name.split(":", 1)
    elif provider_of(spec) not in ("hf", "sglang"):
        return None
    return logged_model(path, arguments.get("model_path") or name, adapters, arguments)


def _warnings(
    spec: EvalSpec, samples: Sequence[EvalSample], call: ModelEvent, scorer: str
) -> list[str]:
    warnings = unapplied_arguments(spec.model.partition("/")[2], spec.model_args)
    if provider_of(spec) == "hf":
        settings = hf_config(call, "generation_config", "values")
    else:  # our provider does not apply these either
        settings = {} if provider_of(spec) == "refgraft" else call.config.model_dump()
    warnings += [
        unapplied_setting(name)
        for name in _UNAPPLIED_SETTINGS
        if settings.get(name) and (name, settings[name]) != ("repetition_penalty", 1)
    ]
    if provider_of(spec) not in ("hf", "refgraft") and call.config.temperature is None:
        text = "The log does not give its server's temperature, so 1 is assumed."
        warnings.append(RunWarning("temperature_assumed", text))
    all_scores = [sample.scores or {} for sample in samples]
    if len({name for scores in all_scores for name in scores}) > 1:
        text = f"The log has several scorers. Only the first, `{scorer}`, is checked."
        warnings.append(RunWarning("first_scorer_only", text))
    marks = [as_number(scores[scorer].value) == 1 for scores in all_scores if scorer in scores]
    if (epochs := max(sample.epoch for sample in samples)) > 1 and marks:
        text = (
            f"Each question counts once, by its first epoch. Over all {epochs} epochs the log's "
            f"mean is {fmean(marks):.2f}."
        )
        warnings.append(RunWarning("first_epoch_only", text))
    return warnings
