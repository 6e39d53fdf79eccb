"""lm-evaluation-harness's `samples_*.jsonl`, and the results file that it writes beside them."""

import json
import re
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from string import ascii_uppercase as LETTERS
from typing import Any

from pydantic import BaseModel, Field

from refgraft.data.evaluation import Logged, LoggedModel, Rule, Scoring, scores_per_character
from refgraft.data.metadata import keyed
from refgraft.data.prompt_text import are_listed, labelled_options, options_shown
from refgraft.data.readers.files import read_text
from refgraft.data.readers.rows import texts_in, unpacked
from refgraft.errors import InputError, RunWarning
from refgraft.logs.rules import LM_EVAL_FILTERS
from refgraft.logs.types import (
    EDITED,
    TRANSFORMERS_TOP_K,
    Log,
    LoggedQuestion,
    PromptsUnknown,
    Run,
    logged_model,
    parse_json,
    unapplied_arguments,
    unapplied_setting,
    validated,
    validated_lines,
)

_TIME = r"\d{4}-\d\d-\d\dT\d\d-\d\d-\d\d(?:\.\d+)?"
SAMPLES_NAME = re.compile(rf"samples_(?P<task>.+)_(?P<time>{_TIME})\.jsonl(\.\w+)?")
RESULTS_NAME = re.compile(rf".*_(?P<time>{_TIME})\.json")
_LOCAL_MODELS = ("hf", "hf-auto", "huggingface", "vllm", "sglang", "refgraft", "steered")
_TOKEN_LIMITS = ("max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens")
_DEFAULT_MAX_TOKENS = 256
SHORTEST_PASSAGE = 20  # characters; a shorter field may be in the prompt by chance
_MATCH_OPTIONS = ("ignore_case", "ignore_punctuation", "ignore_numbers", "regexes_to_ignore")


class _Arguments(BaseModel, extra="forbid"):
    arg_0: str
    arg_1: str | dict[str, Any]  # a continuation to score, or the settings to generate with


class LoggedDoc(BaseModel, extra="allow"):
    """One line of a samples file. Its metrics are further fields."""

    doc_id: int | str
    doc: dict[str, Any]
    target: str | int
    arguments: dict[str, dict[str, Any]]
    resps: list[list[Any]] = []
    filtered_resps: list[Any] = []
    filter: str = "none"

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
    def usable_metrics(self) -> tuple[str, ...]:
        return ("exact_match", "acc") if self.is_generated else ("acc", "acc_norm")

    @property
    def first_metric(self) -> str:
        return next((name for name in self.usable_metrics if self.metric(name) is not None), "")


class _Scores(BaseModel):
    scores: list[float]


class _Generation(BaseModel, extra="allow"):
    until: str | list[str] | None = None
    do_sample: bool | None = None
    temperature: float = Field(0.0, ge=0)
    top_k: int = TRANSFORMERS_TOP_K
    top_p: float | None = Field(None, gt=0)
    limit: int = Field(ge=1)


class _Pipeline(BaseModel):
    name: str
    filter: list[dict[str, Any]]


class _Task(BaseModel):
    num_fewshot: int | None = None
    metric_list: list[dict[str, Any]] | None = None
    filter_list: list[_Pipeline] | None = None
    process_results: Any = None


class _Config(BaseModel):
    model: str = ""
    model_args: str | dict[str, Any] | None = None
    model_dtype: str | None = None
    limit: float | None = None
    gen_kwargs: Any = None

    @property
    def arguments(self) -> dict[str, Any]:
        if not isinstance(self.model_args, str):
            return self.model_args or {}
        given = (argument.partition("=") for argument in self.model_args.split(","))
        words = {"true": True, "false": False, "none": None}
        return {name.strip(): words.get(value.lower(), value) for name, _, value in given if name}

    @property
    def is_edited(self) -> bool:
        return self.model == "steered" or not {"graft", "check"}.isdisjoint(self.arguments)


class _Results(BaseModel):
    config: _Config = _Config()
    configs: dict[str, _Task] = {}
    system_instruction: str | None = None
    chat_template: Any = None
    fewshot_as_multiturn: bool | None = None
    sizes: dict[str, dict[str, Any]] = Field(default={}, validation_alias="n-samples")

    def naming(self, task: str) -> tuple[str, ...]:
        """The task, and the flags that shaped its prompts."""
        words, examples = [task], self.configs.get(task, _Task()).num_fewshot
        if examples is not None:
            words += ["--num_fewshot", str(examples)]
        if self.system_instruction:
            words.append(f"--system_instruction={self.system_instruction}")
        if self.chat_template:
            words.append("--apply_chat_template")
            if examples:
                words += ["--fewshot_as_multiturn", str(bool(self.fewshot_as_multiturn))]
        return tuple(words)


def run_of(path: Path) -> Run:
    task, time = _name_and_time(path)
    results = _results(path) or _Results()
    config, stated = results.config, results.configs.get(task, _Task())
    settings = [results.naming(task), config.limit, config.gen_kwargs, stated.model_dump()]
    identity = [str(path.parent), config.model, config.arguments, *settings]
    return Run(
        path=path,
        task=task,
        identity=json.dumps(identity, sort_keys=True),
        time=time,
        is_edited=config.is_edited,
    )


def samples_of(results: Path) -> list[Path]:
    """The samples files that were written with this results file."""
    time = (name := RESULTS_NAME.fullmatch(results.name)) and name["time"]
    paths = sorted(results.parent.glob(f"samples_*_{time}.jsonl*"))
    if not paths:
        raise InputError(f"{results}: holds only results; --log_samples writes samples_*.jsonl.")
    return paths


def load(path: Path) -> tuple[list[LoggedDoc], bool]:
    """Each doc once, under the first filter, and whether the log has other filters."""
    if not (lines := list(validated_lines(path, LoggedDoc))):
        raise InputError(f"{path}: the file has no rows.")
    by_id = {line.doc_id: line for line in lines if line.filter == lines[0].filter}
    for line in lines:
        # As text, since a doc may hold NaN, which equals nothing.
        if (kept := by_id.get(line.doc_id, line)) is not line and repr(kept.doc) != repr(line.doc):
            raise InputError(f"{path}: the id {line.doc_id} is also that of a different question.")
    return list(by_id.values()), any(line.filter != lines[0].filter for line in lines)


def questions_of(
    path: Path, samples: Sequence[LoggedDoc], *, by_position: bool = False
) -> list[LoggedQuestion]:
    """`by_position` says that a target is a position, where it could also be a choice's text."""
    metric = samples[0].first_metric
    if samples[0].is_generated:
        return [_written_question(path, sample, metric) for sample in samples]
    questions = [_scored_question(path, sample, metric) for sample in samples]
    return _with_right_choices(path, samples, questions, by_position)


def read(path: Path) -> Log:
    name, results = _name_and_time(path)[0], _results(path)
    config = (results or _Results()).config
    samples, has_other_filters = load(path)
    asked = results.sizes.get(name, {}).get("effective") if results else None
    # With --samples, lm-eval counts the docs that it did not ask too.
    if isinstance(asked, int) and len(samples) < asked and _are_the_first(samples):
        raise InputError(f"{path}: holds {len(samples):,} of the {asked:,} samples that were run.")
    questions, first = questions_of(path, samples), samples[0]
    if str(questions[0].prompt).startswith(('[{"role"', '["[{')):
        raise PromptsUnknown(f"{path}: its prompts were sent to a chat API, not supported yet")
    warnings = _warnings(config, results is not None)
    if has_other_filters:
        text = f"The log has several filters. Only the first, `{first.filter}`, is checked."
        warnings.append(RunWarning("first_filter_only", text))
    if first.is_generated:
        scoring = _generation(path, config, _requests(path, first)[0], warnings)
    elif first.first_metric == "acc_norm":
        description = "the likeliest choice per character, as lm-eval's acc_norm"
        scoring = Scoring(description=description, per_character=True)
    else:
        scoring = Scoring(description=f"the likeliest choice, as lm-eval's {first.first_metric}")
    return Log(
        path=path,
        name=name,
        origin="lm-eval",
        task=(results or _Results()).naming(name),
        questions=tuple(questions),
        metadata={str(sample.doc_id): keyed(sample.doc) for sample in samples},
        scoring=scoring,
        scorer=first.first_metric,
        stated_rule=_stated_rule(results.configs.get(name), first.filter) if results else None,
        model=_model(path, config),
        obstacle=_obstacle(config, samples),
        warnings=tuple(warnings),
    )


def _are_the_first(samples: Sequence[LoggedDoc]) -> bool:
    return {sample.doc_id for sample in samples} == set(range(len(samples)))


def _name_and_time(path: Path) -> tuple[str, str]:
    name = SAMPLES_NAME.fullmatch(path.name)
    return (name["task"], name["time"]) if name else (path.stem, "")


def _results(samples: Path) -> _Results | None:
    time = _name_and_time(samples)[1]
    path = next(samples.parent.glob(f"[!.]*_{time}.json"), None) if time else None
    return validated(path, _Results, parse_json(path, read_text(path))) if path else None


def _requests(path: Path, sample: LoggedDoc) -> list[_Arguments]:
    where = f"{path}, doc {sample.doc_id}"
    given = sample.requests
    if not given or any(request.keys() != _Arguments.model_fields.keys() for request in given):
        raise PromptsUnknown(f"{where}: perplexity and image tasks are not supported")
    while given and not given[-1]["arg_0"]:
        given.pop()  # mutual information scores each choice again, after an empty prompt
    requests = [validated(where, _Arguments, request) for request in given]
    is_scored = [isinstance(request.arg_1, str) for request in requests]
    if is_scored != [False] and (
        len(requests) < 2 or not all(is_scored) or len({request.arg_0 for request in requests}) > 1
    ):
        raise PromptsUnknown(f"{where}: the task does not score several choices after one prompt")
    return requests


def _asked(sample: LoggedDoc, prompt: str, options: Sequence[str]) -> LoggedQuestion:
    """The prompt, and the part of it that shows the doc's own texts."""
    shown = [text for text in texts_in(sample.doc) if text in prompt and text not in options]
    long = [text for text in shown if len(text) >= SHORTEST_PASSAGE]
    starts = {text: prompt.rindex(text) for text in long or sorted(shown, key=len)[-1:]}
    span = None
    if starts:
        ends = [start + len(text) for text, start in starts.items()]
        ends += [prompt.rindex(option) + len(option) for option in options]
        span = min(starts.values()), max(ends)
    return LoggedQuestion(id=str(sample.doc_id), prompt=prompt, options=tuple(options), span=span)


def _wanted(sample: LoggedDoc, names: Sequence[str] = ()) -> list[str]:
    """A target is logged as a string, even where it was a list."""
    target = str(sample.target)
    listed = None if target.strip() in names else unpacked(target)
    return list(map(str, listed)) if isinstance(listed, list) else [target]


def _scored_question(path: Path, sample: LoggedDoc, metric: str) -> LoggedQuestion:
    where, requests = f"{path}, doc {sample.doc_id}", _requests(path, sample)
    # The harness moves the white space that ends a prompt to its continuations.
    whole, prompt = requests[0].arg_0, requests[0].arg_0.rstrip()
    choices = tuple(whole[len(prompt) :] + str(request.arg_1) for request in requests)
    options = options_shown(prompt, list(map(str.strip, choices)), texts_in(sample.doc))
    firsts = [r[0] if isinstance(r, list) and r else r for r in sample.filtered_resps]
    scores = validated(where, _Scores, {"scores": firsts[: len(choices)]}).scores
    if len(scores) < len(choices):
        raise InputError(f"{where}: the log does not give every choice's score.")
    if metric == "acc_norm":
        scores = scores_per_character(choices, scores)
    mark = sample.metric(metric)
    logged = Logged(mark == 1, scores.index(max(scores))) if mark in (0, 1) else None
    return replace(_asked(sample, prompt, options), targets=choices, logged=logged)


def _with_right_choices(
    path: Path, samples: Sequence[LoggedDoc], questions: Sequence[LoggedQuestion], by_position: bool
) -> list[LoggedQuestion]:
    """The target `2` may be the third choice or the choice "2". The logged marks tell which."""
    readings = [
        [_right(sample, q, by_text) for sample, q in zip(samples, questions, strict=True)]
        for by_text in (False, True)
    ]
    best = min(readings, key=lambda reading: reading.count(()))
    fitting = [reading for reading in readings if () not in reading] or [best]
    if by_position:
        fitting = fitting[:1]
    for sample, first, *others in zip(samples, *fitting, strict=True):
        where = f"{path}, doc {sample.doc_id}: the target {reprlib.repr(sample.target)}"
        if not first:
            raise PromptsUnknown(f"{where} is not the one choice that the task marks right")
        if any(other != first for other in others):
            raise PromptsUnknown(
                f"{where} could be a choice's text or a position (if a position, pass --reword "
                "--answer-base 0)"
            )
    return [replace(q, right=right) for q, right in zip(questions, fitting[0], strict=True)]


def _right(sample: LoggedDoc, question: LoggedQuestion, by_text: bool) -> tuple[int, ...]:
    """The targets' places among the choices, or () if that contradicts the logged mark."""
    names = [text.strip() if by_text else str(at) for at, text in enumerate(question.targets)]
    wanted = [target.strip() for target in _wanted(sample, names)]
    if not set(wanted) <= set(names):
        return ()
    right, logged = tuple(dict.fromkeys(map(names.index, wanted))), question.logged
    return right if logged is None or logged.correct == (logged.predicted in right) else ()


def _written_question(path: Path, sample: LoggedDoc, metric: str) -> LoggedQuestion:
    """The target is a listed option's letter, perhaps in brackets, or its text."""
    prompt, wanted, mark = _requests(path, sample)[0].arg_0, _wanted(sample), sample.metric(metric)
    options = labelled_options(prompt, known=texts_in(sample.doc))
    targets: Sequence[str] = options
    if letter := re.fullmatch(r"(\W*)[A-Z](\W*)", "".join(wanted[:1])):
        targets = [letter[1] + label + letter[2] for label in LETTERS[: len(options)]]
    elif not options:
        lists = (texts for texts in _lists_in(sample.doc) if set(wanted) < set(texts))
        targets = options = tuple(next((texts for texts in lists if are_listed(prompt, texts)), ()))
    question = replace(_asked(sample, prompt, options), answers=tuple(filter(str.strip, wanted)))
    reply = next(iter(next(iter(sample.resps), ())), None)
    if mark in (0, 1) and isinstance(reply, str):
        question = replace(question, logged=Logged(mark == 1, reply=reply))
    if not wanted or not set(wanted) <= set(targets):
        return question
    right = tuple(dict.fromkeys(map(list(targets).index, wanted)))
    return replace(question, targets=tuple(targets), right=right)


def _lists_in(doc: Mapping[str, Any]) -> Iterator[list[str]]:
    for value in doc.values():
        for part in value.values() if isinstance(value, Mapping) else [value]:
            if isinstance(part, list) and all(isinstance(text, str) for text in part):
                yield part


def _generation(path: Path, config: _Config, request: _Arguments, warnings: list[str]) -> Scoring:
    given = dict(request.arg_1) if isinstance(request.arg_1, dict) else {}
    limits = [given.pop(name) for name in _TOKEN_LIMITS if given.get(name) is not None]
    limit = next(iter(limits), config.arguments.get("max_gen_toks", _DEFAULT_MAX_TOKENS))
    settings = validated(path, _Generation, given | {"limit": limit})
    extra = settings.model_extra or {}
    warnings += [unapplied_setting(name) for name, value in extra.items() if value]
    temperature = 0.0 if settings.do_sample is False else settings.temperature
    until = [settings.until] if isinstance(settings.until, str) else settings.until or []
    is_served = config.model in ("vllm", "sglang")
    has_top_k = temperature and settings.top_k > 0 and ("top_k" in given or not is_served)
    return Scoring(
        generates=True,
        temperature=temperature,
        top_k=settings.top_k if has_top_k else None,
        top_p=settings.top_p if temperature else None,
        max_new_tokens=settings.limit,
        stop=tuple(filter(None, until)),
        decodes_alone=not is_served,
    )


def _stated_rule(task: _Task | None, chosen: str) -> Rule | None:
    """None where the task marks by code of its own, which the log does not hold."""
    if task is None or task.process_results:
        return None
    steps = next((entry.filter for entry in task.filter_list or () if entry.name == chosen), [])
    if any(step.get("function") not in LM_EVAL_FILTERS for step in steps):
        return None
    stated = next((m for m in task.metric_list or () if m.get("metric") == "exact_match"), {})
    options = {name: stated[name] for name in _MATCH_OPTIONS if name in stated}
    return Rule("exact_match", {"filters": steps, **options})


def _obstacle(config: _Config, samples: Sequence[LoggedDoc]) -> str | None:
    metric, metrics = samples[0].first_metric, samples[0].usable_metrics
    if config.is_edited:
        return EDITED
    if not metric:
        return f"its task reports neither {' nor '.join(metrics)}, so it cannot be checked yet"
    if any(sample.metric(metric) not in (0, 1) for sample in samples):
        return f"its `{metric}` gives partial credit, which cannot be checked yet"
    if any(len(replies) > 1 for sample in samples for replies in sample.resps):
        return "it draws several replies to each question, which cannot be checked yet"
    if config.arguments.get("think_end_token"):
        return "it was run with `think_end_token`, which cannot be checked yet"
    return None


def _model(path: Path, config: _Config) -> LoggedModel | None:
    arguments = config.arguments
    if config.model not in _LOCAL_MODELS or not (name := arguments.get("pretrained")):
        return None
    adapters = [arguments.get(key) for key in ("peft", "adapter", "lora_local_path")]
    adapters = [one for given in adapters for one in (given if type(given) is list else [given])]
    dtype = config.model_dtype or arguments.get("dtype")
    return logged_model(path, name, adapters, arguments | {"dtype": dtype})


def _warnings(config: _Config, has_results: bool) -> list[str]:
    arguments = config.arguments
    warnings = unapplied_arguments(arguments.get("pretrained"), arguments)
    if arguments.get("add_bos_token") is not None:
        text = (
            "The log's model was given `add_bos_token`. Here a prompt gets a BOS token if the "
            "tokenizer adds one by default."
        )
        warnings.append(RunWarning("add_bos_token_not_applied", text))
    if not has_results:
        text = (
            "The results file is not beside the samples, so the log does not say which model it "
            "ran, or whether that had a graft."
        )
        warnings.append(RunWarning("no_results_file", text))
    return warnings
