"""Mark replies with lm-eval's own filters and its own `exact_match`."""

from collections.abc import Iterable, Mapping, Sequence
from importlib.util import find_spec
from typing import Any

from refgraft.data.types import Pair
from refgraft.errors import InputError
from refgraft.logs.patterns import time_limit

MATCH_OPTIONS = ("ignore_case", "ignore_punctuation", "ignore_numbers", "regexes_to_ignore")


def require_lm_eval(needing: object) -> None:
    if find_spec("lm_eval") is None:
        raise InputError(f"{needing} needs lm-eval: pip install 'refgraft[lm-eval]'")


class ExactMatch:
    """`filters` are as a task's config has them. `docs`, by id, are for those that read one."""

    def __init__(
        self,
        filters: Sequence[Mapping[str, Any]] = (),
        docs: Mapping[str | None, Mapping[str, Any]] = {},
        **options: Any,
    ) -> None:
        require_lm_eval("A log of generated replies")
        from lm_eval.api.metrics import exact_match_fn
        from lm_eval.filters import filter_registry

        self._filters = []
        for step in filters:
            name = step.get("function")
            if name == "custom" or name not in filter_registry:  # the log holds only its source
                raise ValueError("one of its filters is the task's own code")
            with time_limit():
                arguments = {key: value for key, value in step.items() if key != "function"}
                self._filters.append(filter_registry.get(name)(**arguments))
        self._match, self._options, self._docs = exact_match_fn, options, docs
        self._filtered: dict[tuple[str | None, str], Any] = {}

    def filter_all(self, replies: Iterable[tuple[str | None, str]]) -> None:
        if not (new := list(dict.fromkeys(key for key in replies if key not in self._filtered))):
            return
        texts: Any = [[reply] for _, reply in new]
        docs = [self._docs.get(id, {}) for id, _ in new]
        with time_limit(len(new)):
            for step in self._filters:
                texts = list(step.apply(texts, docs))
        firsts = (text[0] if isinstance(text, list) and text else text for text in texts)
        self._filtered.update(zip(new, firsts, strict=True))

    def __call__(self, pair: Pair, reply: str) -> bool:
        assert pair.answer is not None
        self.filter_all([(pair.id, reply)])
        given, target = str(self._filtered[pair.id, reply]), pair.choices[pair.answer]
        with time_limit():
            marks = self._match(predictions=[given], references=[target], **self._options)
        return bool(marks["exact_match"] == 1)
