"""Each question's subject and cluster, from a row's columns or a logged sample's metadata."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from refgraft.data.evaluation import Item
from refgraft.data.readers.rows import UnreadableCell, column_key, is_blank
from refgraft.data.types import Pair, Question
from refgraft.errors import InputError

Tagged = TypeVar("Tagged", Question, Pair, Item)
Metadata = Mapping[str, Any]  # one question's fields, by `column_key`

_SUBJECT_FIELDS = ("subject", "category", "topic")
_FEWEST_PER_SUBJECT = 5  # questions, on average
_MOST_LISTED = 20


def keyed(fields: Mapping[str, Any] | None) -> dict[str, Any]:
    return {column_key(name): value for name, value in (fields or {}).items()}


@dataclass
class ClusterField:
    """The field that `--cluster` names. It notes the fields of every source that it reads."""

    name: str
    filled: dict[str, None] = field(default_factory=dict)  # those that have a value, in order

    @property
    def key(self) -> str:
        return column_key(self.name)

    def read(self, metadata: Metadata) -> str:
        self.filled |= {key: None for key, value in metadata.items() if not is_blank(value)}
        if is_blank(value := metadata.get(self.key)):
            return ""
        if isinstance(value, UnreadableCell):
            raise InputError(f"--cluster {self.name}: {value}.")
        if isinstance(value, list | dict):
            return json.dumps(value, sort_keys=True, default=str) if value else ""
        return str(value).strip()

    def require(self) -> None:
        """Refuse a field that no row had. One of several sources may lack it."""
        if self.key not in self.filled:
            listing = ", ".join(list(self.filled)[:_MOST_LISTED])
            others = f"the fields are {listing}" if listing else "these questions have no fields"
            raise InputError(f"--cluster {self.name}: no question has this field; {others}.")


def subject_field(rows: Sequence[Metadata]) -> str | None:
    """One field for the whole source, so that subjects are not mixed with broader categories."""
    return next((key for key in _SUBJECT_FIELDS if any(_name(row.get(key)) for row in rows)), None)


def _name(value: object) -> str:
    if not isinstance(value, str | int | float) or isinstance(value, UnreadableCell):
        return ""
    return "" if is_blank(value) else str(value).strip()


def with_metadata(
    questions: Sequence[Tagged], rows: Sequence[Metadata], cluster: ClusterField | None
) -> list[Tagged]:
    """Each question with the subject and the cluster that its row gives, if any."""
    key = subject_field(rows)
    tagged = []
    for question, row in zip(questions, rows, strict=True):
        values: dict[str, Any] = {}
        if key and (subject := _name(row.get(key))):
            values["subject"] = subject
        if cluster and (value := cluster.read(row)):
            values["cluster"] = value
        tagged.append(replace(question, **values) if values else question)
    return tagged


def with_logged_metadata(
    items: Sequence[Item], by_id: Mapping[str, Metadata], cluster: str | None
) -> list[Item]:
    """As `with_metadata`, for the items of one log. `cluster` is a field's name."""
    cluster_field = ClusterField(cluster) if cluster else None
    tagged = with_metadata(items, [by_id[str(item.pair.id)] for item in items], cluster_field)
    if cluster_field:
        cluster_field.require()
    return tagged


def with_useful_subjects(items: Sequence[Item], tasks: Sequence[str] = ()) -> tuple[Item, ...]:
    """Keep subjects only if there are several, and they are not nearly unique.

    `tasks` names each item's task, which stands in for a subject that is missing or of no use.
    """
    tasks = tasks or [""] * len(items)
    subjects = [item.subject or task for item, task in zip(items, tasks, strict=True)]
    for names in (subjects, tasks):
        tested = [name for name, item in zip(names, items, strict=True) if item.pair.split != "fit"]
        if 2 <= len(set(tested) - {""}) <= len(tested) / _FEWEST_PER_SUBJECT:
            return tuple(replace(item, subject=n) for item, n in zip(items, names, strict=True))
    return tuple(replace(item, subject="") for item in items)
