"""The logs of Inspect and lm-evaluation-harness, as plain rows of questions."""

import logging
import os
import re
import reprlib
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from string import ascii_uppercase as LETTERS
from typing import Any, NamedTuple

from refgraft.data.readers.answers import check_choices
from refgraft.data.readers.layouts import Layout, Named, find_layout
from refgraft.data.readers.rows import Row, column_key, texts_in, unpacked
from refgraft.errors import InputError, first_line

log = logging.getLogger(__name__)

_BY_LETTER: Named = {"answer_letter": ("target",)}
_TEXT_SCORERS = {"match", "includes", "exact", "answer", "pattern", "f1"}
_SHORTEST_PASSAGE = 20  # characters; a shorter field may be in the prompt by chance
_READ_THE_DOCS = "to read the logged docs as plain rows, pass --columns answer=FIELD"
# Inspect's archives and JSON logs, and lm-eval's samples, as each harness names them.
_TIME = r"\d{4}-\d\d-\d\dT\d\d[:-]\d\d[:-]\d\d"
_LOG_NAME = re.compile(rf".*\.eval|{_TIME}.*\.json|samples_.*_{_TIME}.*\.jsonl")
_MOST_LISTED = 10

_INSPECT_SAMPLE = {"epoch", "input", "target", "messages"}
_INSPECT_HEADER = {"eval", "plan", "status"}
LM_EVAL_SAMPLE = {"docid", "doc", "arguments"}
LM_EVAL_RESULTS = {"configs", "versions", "nshot"}


def log_in_folder(source: str | Path) -> Path | None:
    """A folder's one log. None if `source` is not a folder, or holds no log."""
    if not os.path.isdir(source):  # noqa: PTH112 (Path raises on a name that is too long)
        return None
    found = sorted(path for path in Path(source).glob("[!.]*") if _LOG_NAME.fullmatch(path.name))
    if len(found) > 1:
        names = ", ".join(path.name for path in found[-_MOST_LISTED:])
        earlier = f" and {len(found) - _MOST_LISTED} more" if len(found) > _MOST_LISTED else ""
        raise InputError(f"{source}: holds {len(found)} logs; name one of {names}{earlier}.")
    return found[0] if found else None


def is_log(row: Row) -> bool:
    kinds = (_INSPECT_SAMPLE, _INSPECT_HEADER, LM_EVAL_SAMPLE, LM_EVAL_RESULTS)
    return any(row.cells.keys() >= keys for keys in kinds)


def read_inspect_archive(path: Path) -> list[dict[str, Any]]:
    """The samples of an `.eval` file, whose compression Python's own zipfile cannot read."""
    if find_spec("inspect_ai") is None:
        raise InputError(f"{path}: an .eval log needs Inspect: pip install 'refgraft[inspect]'")
    from inspect_ai.log import read_eval_log

    try:
        archive = read_eval_log(path, format="eval", exclude_fields={"events", "store"})
    except Exception as error:  # a damaged archive fails in zip, zstd, JSON or pydantic
        raise InputError(f"{path}: not a readable Inspect log ({first_line(error)}).") from error
    if not archive.samples:
        raise _no_samples(path)
    return [sample.model_dump(exclude={"events_data"}) for sample in archive.samples]


def as_plain_rows(
    source: object, rows: list[Row], named: Named, answer_base: int | None
) -> tuple[list[Row], Named]:
    """A log's questions, each once, and their columns."""
    keys = rows[0].cells.keys()
    if keys >= _INSPECT_HEADER:
        raise _no_samples(source)
    if keys >= LM_EVAL_RESULTS:
        raise InputError(f"{source}: holds only results; --log_samples writes samples_*.jsonl.")
    if keys >= _INSPECT_SAMPLE:
        return _from_inspect(source, rows, named)
    return _from_lm_eval(source, _once_each(rows, "docid", ["doc"]), named, answer_base)


def _no_samples(source: object) -> InputError:
    return InputError(f"{source}: this Inspect log holds no samples; was it --no-log-samples?")


def _once_each(rows: Sequence[Row], id_key: str, keys: Sequence[str]) -> list[Row]:
    """Inspect logs a question in every epoch, and lm-eval for every filter."""
    firsts: dict[str, Row] = {}
    for row in rows:
        first = firsts.setdefault(name := repr(row.get(id_key)), row)
        if any(row.get(key) != first.get(key) for key in keys):
            raise row.error(f"the id {name} is also that of a different question.")
    return list(firsts.values())


def _from_inspect(source: object, rows: list[Row], named: Named) -> tuple[list[Row], Named]:
    """However choices were shuffled, `choices` and `target` agree; the messages may not."""
    scorers = {str(name) for row in rows for name in _mapping(row, "scores")}
    samples = []
    for row in rows:
        if row.get("files"):
            raise row.error("the question comes with files in a sandbox, which an audit lacks.")
        if row.get("choices") and isinstance(target := row.get("target"), list) and target[1:]:
            raise row.error(
                f"{len(target)} answers are given, which Inspect wants all at once; "
                "an audit scores one choice."
            )
        asked = row.get("input")
        if isinstance(asked, list):
            asked = [_text_message(row, message) for message in asked]
        cells = {key: row.get(key) for key in ("id", "choices", "target") if row.get(key) != []}
        cells = {key: value for key, value in cells.items() if value is not None}
        samples.append(Row(row.where, cells | {"input": asked}))
    samples = _once_each(samples, "id", ["input", "choices", "target"])
    if any(map(_has_later_turn, rows)):
        asked = {repr([sample.get("input"), sample.get("choices")]) for sample in samples}
        if 2 * len(asked) <= len(samples):
            raise InputError(
                f"{source}: the model takes several turns and the question is not in the first; "
                "that is not supported yet."
            )
        log.warning("%s: the model takes several turns, and only the first is read.", source)
    if any(sample.get("choices") for sample in samples):
        if "choice" in scorers and not any(part.startswith("answer") for part in named):
            named = named | _BY_LETTER
    elif others := sorted(scorers - _TEXT_SCORERS):
        log.warning("%s: targets are read as short answers, not marked by %s.", source, others[0])
    return samples, named


def _has_later_turn(row: Row) -> bool:
    """Whether the user speaks again after a reply that the model generated."""
    logged = row.get("messages")
    messages = (
        [each for each in logged if isinstance(each, Mapping)] if type(logged) is list else []
    )
    replies = (at for at, message in enumerate(messages) if message.get("source") == "generate")
    return any(each.get("role") == "user" for each in messages[next(replies, len(messages)) :])


def _text_message(row: Row, message: Any) -> dict[str, Any]:
    if not isinstance(message, Mapping):
        raise row.error("each message of the input must be an object.")
    content = message.get("content")
    if isinstance(content, list):
        if not all(isinstance(part, Mapping) and part.get("type") == "text" for part in content):
            raise row.error("the question holds an image or other content that is not text.")
        content = "\n".join(row.as_text(part.get("text"), "a message") for part in content)
    return {"role": message.get("role"), "content": content}


def _mapping(row: Row, key: str) -> Mapping[str, Any]:
    if not isinstance(value := row.get(key) or {}, Mapping):
        raise row.error(f"`{key}` must be an object, not {reprlib.repr(value)}.")
    return value


class _Sample(NamedTuple):
    """What lm-eval logs of one question."""

    row: Row
    doc: Row  # the dataset's own row, which the task may have reordered or only partly shown
    prompt: str
    scored: list[str]  # the continuations; none in a generation task
    targets: list[str]  # any one of them is right


def _from_lm_eval(
    source: object, rows: list[Row], named: Named, answer_base: int | None
) -> tuple[list[Row], Named]:
    """The doc gives the bare question; the requests give the choices in the target's order."""
    if named.keys() - {"question", "context"}:
        return [Row.of(row.where, row.get("doc")) for row in rows], named
    samples = [_sample(row) for row in rows]
    fields = list(dict.fromkeys(key for sample in samples for key in sample.doc.cells))
    layout = find_layout(source, fields, named | dict.fromkeys(("choices", "answer", "id"), ()))
    labelled = all(_are_labels(sample.scored) for sample in samples)
    plain = []
    for sample in samples:
        cells = _as_shown(sample, layout, named, labelled)
        if not sample.scored:
            cells["target"] = _written_targets(sample, cells.get("choices"))
        plain.append(Row(sample.row.where, cells))
    if scored := [(s, row) for s, row in zip(samples, plain, strict=True) if s.scored]:
        right = _right_choices([sample for sample, _ in scored], answer_base)
        for (_, row), indices in zip(scored, right, strict=True):
            row.cells["target"] = [LETTERS[index] for index in indices]
    return plain, _BY_LETTER if any(row.get("choices") for row in plain) else {}


def in_order(requests: Mapping[str, Any]) -> list[Any]:
    """lm-eval's requests by their numbers, because a tool that rewrites JSON may reorder keys."""
    return [requests[key] for key in sorted(requests, key=lambda key: (len(key), key))]


def _sample(row: Row) -> _Sample:
    requests = [Row.of(row.where, each).cells for each in in_order(_mapping(row, "arguments"))]
    if not requests or any(request.keys() != {"arg0", "arg1"} for request in requests):
        raise row.error("not a question in text: perplexity and image tasks cannot be read.")
    prompt = row.as_text(requests[0]["arg0"], "the prompt")
    scored = []
    if not isinstance(requests[0]["arg1"], Mapping):
        # Mutual information scores each choice again, after an empty prompt.
        requests = [request for request in requests if request["arg0"]]
        if len(requests) < 2 or any(request["arg0"] != prompt for request in requests):
            raise row.error("the task does not score several choices after one prompt.")
        scored = [row.as_text(request["arg1"], "a choice").strip() for request in requests]
        check_choices(row, scored)
    target = row.text("target") or ""
    targets = [target]
    if isinstance(listed := unpacked(target), list) and target not in scored:
        # Numbers that a model must write out are more likely one answer than several.
        if not listed or (not scored and listed[1:] and not all(type(t) is str for t in listed)):
            raise row.error(f"the target {reprlib.repr(target)} could be one answer or several.")
        targets = [str(item).strip() for item in listed]
    doc = Row(row.where, {column_key(key): cell for key, cell in _mapping(row, "doc").items()})
    return _Sample(row, doc, prompt, scored, targets)


def _are_labels(scored: Sequence[str]) -> bool:
    bare = [text.strip("().").upper() for text in scored]
    runs = (LETTERS, range(len(bare)), range(1, len(bare) + 1))
    return any(bare == list(map(str, run))[: len(bare)] for run in runs)


def _as_shown(sample: _Sample, layout: Layout, named: Named, labelled: bool) -> dict[str, Any]:
    """The question, its passage and its choices, checked against the prompt."""
    row, doc, prompt, scored, _ = sample
    stem = doc.text(layout.question)
    passages = list(filter(None, map(doc.text, layout.context)))
    if not stem or stem not in prompt:
        raise row.error(
            f"the prompt does not show the doc's `{layout.question}`; "
            "name the question with --columns question=FIELD."
        )
    choices = scored
    if labelled or not scored:
        labels = [text.strip("().") for text in scored] or LETTERS
        choices = _listed(sample, prompt.rpartition(stem)[2], labels)
        if len(choices) < len(scored):
            raise row.error(f"the prompt lists no choices after the question; {_READ_THE_DOCS}.")
    if "context" not in named:
        passages = [passage for passage in passages if passage in prompt and passage not in stem]
        for field, value in doc.cells.items():
            for text in texts_in(value):
                is_known = any(text in part for part in (stem, *passages, *choices, *scored))
                if len(text) >= _SHORTEST_PASSAGE and text in prompt and not is_known:
                    raise row.error(
                        f"the prompt also shows the doc's `{field}`; keep it with "
                        f"--columns context={field}, or leave it out with --columns context=."
                    )
    cells = {"id": row.get("docid"), "input": stem, "context": "\n\n".join(passages)}
    return cells | {"choices": choices} if choices else cells


def _listed(sample: _Sample, rest: str, labels: Sequence[str]) -> list[str]:
    """The doc's texts that stand after these labels, as in `B. water`, in the prompt's order."""
    texts = sorted(set(texts_in(sample.doc.cells)), key=len, reverse=True)
    choices: list[str] = []
    for label in labels:
        if not (mark := re.search(rf"(?<![^\s(]){re.escape(label)}[.):]\s*", rest)):
            break
        rest = rest[mark.end() :]
        # A choice ends with its line or its turn, or at the next label.
        ending = re.compile(r"[ \t]*(\r?\n|$|<\||<end_of_turn>|\[/INST\])|,?\s+\(?\w[.):]")
        whole = (text for text in texts if rest.startswith(text) and ending.match(rest, len(text)))
        if (choice := next(whole, None)) is None:
            if not choices:  # `A:` also opens an answer
                break
            raise sample.row.error(f"choice {label} is no field of the doc; {_READ_THE_DOCS}.")
        choices.append(choice)
        rest = rest[len(choice) :]
    return choices


def _right_choices(samples: Sequence[_Sample], answer_base: int | None) -> list[list[int]]:
    """A target is logged as a string, so `2` may be the third choice or the choice "2"."""
    readings = [[_indices(s, list(map(str, range(len(s.scored))))) for s in samples]]
    if answer_base is None or None in readings[0]:
        readings.append([_indices(sample, sample.scored) for sample in samples])
    best = min(readings, key=lambda found: found.count(None))
    fitting = [found for found in readings if None not in found] or [best]
    indices = []
    for sample, first, *others in zip(samples, *fitting, strict=True):
        target = reprlib.repr(", ".join(sample.targets))
        if first is None:
            raise sample.row.error(
                f"the target {target} is not the one choice that the task marks right; "
                f"{_READ_THE_DOCS}."
            )
        if any(other != first for other in others):
            raise sample.row.error(
                f"the target {target} could be a choice's text or a position; pass "
                "--answer-base 0, or --columns answer_text=FIELD."
            )
        indices.append(first)
    return indices


def _indices(sample: _Sample, names: list[str]) -> list[int] | None:
    """The targets' places among `names`, unless the logged accuracy contradicts them."""
    if not set(sample.targets) <= set(names):
        return None
    indices = [names.index(target) for target in sample.targets]
    if (accuracy := sample.row.get("acc")) is None:
        return indices
    try:
        scores = [float(reply[0]) for reply in sample.row.get("filteredresps")[: len(names)]]
        return indices if float(accuracy) == (scores.index(max(scores)) in indices) else None
    except (TypeError, ValueError, LookupError) as error:
        raise sample.row.error("the logged scores are not numbers.") from error


def _written_targets(sample: _Sample, choices: list[str] | None) -> list[str]:
    """A generation task's answers, where they are the texts that a right reply must match."""
    # GSM8K's answer follows its working.
    row, targets = sample.row, [target.rpartition("#### ")[2] for target in sample.targets]
    target = targets[0]
    if (matched := row.get("exactmatch")) is None:
        raise row.error(f"the task is not marked by exact match; {_READ_THE_DOCS}.")
    is_letter = re.fullmatch(r"\(?[A-Z]\)?", target)
    if choices and not is_letter:
        raise row.error(f"the target is not the letter of a listed choice; {_READ_THE_DOCS}.")
    # A task that has choices may log a position here, and look up its text only to mark.
    has_choices = any(re.search("choice|option", field) for field in sample.doc.cells)
    reply = re.sub(r"\D", "", str(row.get("filteredresps")))
    is_unseen = all(answer.isdigit() and answer not in reply for answer in targets)
    contradicted = is_unseen and str(matched) in ("1", "1.0")
    if not choices and (contradicted or (has_choices and (is_letter or target.isdigit()))):
        raise row.error(f"the target {target!r} may stand for a choice; {_READ_THE_DOCS}.")
    return targets
