"""A log's questions without the harness's prompts, for `--reword` and `read_questions`.

The harness's reader gives rows, which are then read as those of any file of questions.
"""

from __future__ import annotations

import logging
import re
import reprlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from string import ascii_uppercase as LETTERS
from typing import TYPE_CHECKING, Any

from refgraft.data.metadata import ClusterField, keyed, with_metadata
from refgraft.data.prompt_text import as_labels, labelled_options, text_of
from refgraft.data.readers.layouts import Layout, Named, find_layout
from refgraft.data.readers.parsing import parse_questions
from refgraft.data.readers.rows import Row, texts_in, unpacked
from refgraft.data.types import Question
from refgraft.errors import InputError
from refgraft.logs import lm_eval_log
from refgraft.logs.finding import reader_of
from refgraft.logs.inspect_samples import content_besides_text, load_samples, metadata_by_id
from refgraft.logs.lm_eval_log import SHORTEST_PASSAGE, LoggedDoc
from refgraft.logs.lm_eval_results import TaskConfig, logs_of
from refgraft.logs.types import LoggedQuestion, PromptsUnknown

if TYPE_CHECKING:
    from inspect_ai.log import EvalSample

log = logging.getLogger(__name__)

_BY_LETTER: Named = {"answer_letter": ("target",)}
_TEXT_SCORERS = {"match", "includes", "exact", "answer", "pattern", "f1"}
_READ_THE_DOCS = "to read the logged docs as plain rows, pass --columns answer=FIELD"


def bare_questions(
    path: Path,
    named: Named,
    *,
    answer_base: int | None = None,
    seed: int = 0,
    cluster: ClusterField | None = None,
) -> list[Question]:
    """Each of the log's questions once, whether or not a check could reproduce its score."""
    if reader_of(path) is lm_eval_log:
        logs, questions = logs_of(path), []
        for task, file in logs.files.items():
            by_filter, config = lm_eval_log.load(file), TaskConfig()
            config = logs.results.configs.get(task, config) if logs.results else config
            docs = next(iter(by_filter.values()))
            rows, columns = _lm_eval_rows(file, docs, config, named, answer_base)
            read = parse_questions(file, rows, columns, answer_base=answer_base, seed=seed)
            read = with_metadata(read, [keyed(doc.doc) for doc in docs], cluster)
            if len(logs.files) > 1:
                read = [replace(q, id=f"{task}/{q.id}", subject=task) for q in read]
            questions += read
        return questions
    samples = load_samples(path)
    rows, named = _inspect_rows(path, samples, named)
    questions = parse_questions(path, rows, named, answer_base=answer_base, seed=seed)
    return with_metadata(questions, list(metadata_by_id(samples).values()), cluster)


def _inspect_rows(
    path: Path, samples: Sequence[EvalSample], named: Named
) -> tuple[list[Row], Named]:
    """However choices were shuffled, `choices` and `target` agree; the messages may not."""
    by_id: dict[str, Row] = {}
    for sample in samples:
        row = _inspect_row(path, sample)
        if by_id.setdefault(str(sample.id), row) != row:
            raise row.error("its id is also that of a different question.")
    rows = list(by_id.values())
    if any(map(_has_later_turn, samples)):
        if 2 * len({repr([row.get("input"), row.get("choices")]) for row in rows}) <= len(rows):
            raise InputError(
                f"{path}: the model takes several turns and the question is not in the first; "
                "that is not supported yet."
            )
        log.warning("%s: the model takes several turns, and only the first is read.", path)
    scorers = {name for sample in samples for name in sample.scores or ()}
    if any(sample.choices for sample in samples):
        if "choice" in scorers and not any(part.startswith("answer") for part in named):
            named = named | _BY_LETTER
    elif others := sorted(scorers - _TEXT_SCORERS):
        log.warning("%s: targets are read as short answers, not marked by %s.", path, others[0])
    return rows, named


def _inspect_row(path: Path, sample: EvalSample) -> Row:
    cells = {"id": sample.id, "choices": sample.choices, "target": sample.target}
    cells = {key: value for key, value in cells.items() if value not in (None, [])}
    row = Row(f"{path}, sample {sample.id}", cells | {"input": sample.input})
    if sample.files:
        raise row.error("the question comes with files in a sandbox, which an audit lacks.")
    if sample.choices and isinstance(sample.target, list) and len(sample.target) > 1:
        raise row.error(
            f"{len(sample.target)} answers are given, which Inspect wants all at once; "
            "an audit scores one choice."
        )
    if not isinstance(sample.input, str):
        if content_besides_text(sample.input):
            raise row.error("the question holds an image or other content that is not text.")
        row.cells["input"] = [{"role": turn.role, "content": turn.text} for turn in sample.input]
    return row


def _has_later_turn(sample: EvalSample) -> bool:
    """Whether the user speaks again after a reply that the model generated."""
    messages = sample.messages
    replies = (at for at, message in enumerate(messages) if message.source == "generate")
    return any(message.role == "user" for message in messages[next(replies, len(messages)) :])


def _lm_eval_rows(
    path: Path, docs: Sequence[LoggedDoc], config: TaskConfig, named: Named, answer_base: int | None
) -> tuple[list[Row], Named]:
    """The doc gives the bare question; the requests give the choices in the target's order."""
    if named.keys() - {"question", "context"}:
        return [Row.of(f"{path}, doc {doc.doc_id}", doc.doc) for doc in docs], named
    metric = next((m for m in docs[0].markable_metrics if docs[0].metric(m) is not None), "")
    try:
        questions, odd = lm_eval_log.questions_of(
            path, docs, metric, config, by_position=answer_base is not None
        )
    except PromptsUnknown as error:
        raise InputError(f"{error}; {_READ_THE_DOCS}.") from error
    for id, reason in odd.items():
        raise InputError(f"{path}, doc {id}: {reason}; {_READ_THE_DOCS}.")
    if any(question.scored_ending for question in questions):
        raise InputError(f"{path}: its choices are part of its prompts; {_READ_THE_DOCS}.")
    doc_rows = [Row(f"{path}, doc {doc.doc_id}", keyed(doc.doc)) for doc in docs]
    fields = dict.fromkeys(key for row in doc_rows for key in row.cells)
    layout = find_layout(path, fields, named | dict.fromkeys(("choices", "answer", "id"), ()))
    is_labelled = all(as_labels(question.targets) for question in questions)
    rows = []
    for doc, row, question in zip(docs, doc_rows, questions, strict=True):
        prompt = text_of(question.prompt)
        if not (stem := row.text(layout.question)) or stem not in prompt:
            raise row.error(
                f"the prompt does not show the doc's `{layout.question}`; "
                "name the question with --columns question=FIELD."
            )
        scored = [] if doc.is_generated else [target.strip() for target in question.targets]
        choices = scored
        if is_labelled or not scored:
            choices = _choices_after_labels(row, prompt.rpartition(stem)[2], as_labels(scored))
        passages = list(filter(None, map(row.text, layout.context)))
        if "context" not in named:
            passages = _shown_passages(row, layout, prompt, stem, [*choices, *scored])
        cells: dict[str, Any] = {"id": question.id, "input": stem, "context": "\n\n".join(passages)}
        if choices:
            cells["choices"] = choices
        if scored:
            cells["target"] = _right_letters(row, doc, question)
        else:
            cells["target"] = _written_targets(row, doc, question, choices)
        rows.append(Row(row.where, cells))
    return rows, _BY_LETTER if any(row.get("choices") for row in rows) else {}


def _choices_after_labels(row: Row, text: str, labels: Sequence[str]) -> list[str]:
    """The doc's texts that `text` lists, as in `B. water`. A generation task has no `labels`."""
    doc_texts = set(texts_in(row.cells))
    listed = labelled_options(text, labels or LETTERS, doc_texts)
    listed = listed or labelled_options(text, labels or LETTERS)
    if len(listed) < len(labels):
        raise row.error(f"the prompt lists no choices after the question; {_READ_THE_DOCS}.")
    for label, choice in zip(labels or LETTERS, listed, strict=False):
        if choice not in doc_texts:
            raise row.error(f"choice {label} is no field of the doc; {_READ_THE_DOCS}.")
    return list(listed)


def _shown_passages(
    row: Row, layout: Layout, prompt: str, stem: str, choices: Sequence[str]
) -> list[str]:
    """Refuses a prompt that shows more of the doc than its question, passages and choices."""
    texts = filter(None, map(row.text, layout.context))
    passages = [text for text in texts if text in prompt and text not in stem]
    for field, value in row.cells.items():
        for text in texts_in(value):
            is_kept = any(text in part for part in (stem, *passages, *choices))
            if len(text) >= SHORTEST_PASSAGE and text in prompt and not is_kept:
                raise row.error(
                    f"the prompt also shows the doc's `{field}`; keep it with "
                    f"--columns context={field}, or leave it out with --columns context=."
                )
    return passages


def _right_letters(row: Row, doc: LoggedDoc, question: LoggedQuestion) -> list[str]:
    # With partial credit, as in TruthfulQA's mc2, the target is only a placeholder.
    if doc.metric("acc") not in (0, 1, None):
        raise row.error(
            f"the target is not the one choice that the task marks right; {_READ_THE_DOCS}."
        )
    if len(question.targets) > len(LETTERS):
        raise row.error(f"a question may have at most {len(LETTERS)} choices.")
    return [LETTERS[index] for index in question.right]


def _written_targets(
    row: Row, doc: LoggedDoc, question: LoggedQuestion, choices: Sequence[str]
) -> list[str]:
    """A generation task's answers, where they are the texts that a right reply must match."""
    listed = None if question.answers == (doc.target,) else unpacked(doc.target)
    # Numbers that a model must write out are more likely one answer than several.
    if isinstance(listed, list) and (not listed or (listed[1:] and {*map(type, listed)} != {str})):
        raise row.error(f"the target {reprlib.repr(doc.target)} could be one answer or several.")
    if (matched := doc.metric("exact_match")) is None:
        raise row.error(f"the task is not marked by exact match; {_READ_THE_DOCS}.")
    # GSM8K's answer follows its working.
    targets = [answer.strip().rpartition("#### ")[2] for answer in question.answers] or [""]
    is_letter = re.fullmatch(r"\(?[A-Z]\)?", targets[0])
    if choices and not is_letter:
        raise row.error(f"the target is not the letter of a listed choice; {_READ_THE_DOCS}.")
    # A task that has choices may log a position here, and look up its text only to mark.
    has_choices = any(re.search("choice|option", field) for field in row.cells)
    digits = re.sub(r"\D", "", str(doc.filtered_resps))
    contradicted = matched == 1 and all(t.isdigit() and t not in digits for t in targets)
    if not choices and (contradicted or (has_choices and (is_letter or targets[0].isdigit()))):
        raise row.error(f"the target {targets[0]!r} may stand for a choice; {_READ_THE_DOCS}.")
    return targets
