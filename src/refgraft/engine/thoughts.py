"""The marks that a model puts around its reasoning."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

_TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]|◁[^▷\s]+▷")
# As in <think>, </seed:think>, [THINK] and <thought>.
_THOUGHT_TAG = re.compile(r"(?i)([<\[◁])/?((?:\w+:)?(?:think|thinking|thought)[>\]▷])")
_FINAL_CHANNEL = "<|channel|>final<|message|>"


@dataclass(frozen=True)
class ThoughtMarks:
    opening: str
    closing: str  # all that stands between a thought and the reply
    are_known: bool = True  # False if the model names none, and these are the commonest marks

    @property
    def end(self) -> str:
        """The first mark after a thought, at which to stop generating it."""
        return tag[0] if (tag := _TAG.search(self.closing)) else self.closing.strip()

    def just_opened(self, text: str) -> bool:
        return text.rstrip().endswith(self.opening.strip())

    def is_empty_thought(self, text: str) -> bool:
        return without_space(text) == without_space(self.opening + self.closing)

    def split(self, text: str, is_open: bool = False) -> tuple[str | None, str]:
        """Returns `(thought, reply)`. With `is_open`, the text starts inside a thought.

        The reply follows the last thought. A thought that is never closed runs to the end.
        """
        opening, closing = _loosely(self.opening), _loosely(self.closing)
        *thoughts, rest = closing.split(text)
        if is_open and not thoughts:
            thoughts, rest = [rest], ""
        reply, *unclosed = opening.split(rest)
        if not thoughts and not unclosed:
            return None, text
        return "\n".join(opening.sub("", part).strip() for part in thoughts + unclosed), reply


def marks_in_example(generation_prompt: str, before: str, between: str) -> ThoughtMarks | None:
    """From what a template wrote `before` an example thought, and `between` it and the reply."""
    if not between.strip():
        return None
    if (opening := before.removeprefix(generation_prompt)) != before and opening.strip():
        return ThoughtMarks(opening, between)
    tags = list(_TAG.finditer(before))  # the generation prompt opens the thought itself
    return ThoughtMarks(before[tags[-1].start() :], between) if tags else None


def marks_named(template: str, reply_header: str, added_tokens: Iterable[str]) -> ThoughtMarks:
    """For a template that writes no thoughts itself: the marks that it or the tokenizer names."""
    if _FINAL_CHANNEL in reply_header:  # gpt-oss's format
        closing = f"<|end|><|start|>assistant{_FINAL_CHANNEL}"
        return ThoughtMarks("<|channel|>analysis<|message|>", closing)
    names = " ".join([template, *added_tokens])
    if "<channel|>" in names:  # Gemma 4's
        return ThoughtMarks("<|channel>thought\n", "\n<channel|>")
    tag = _THOUGHT_TAG.search(names)
    if tag and tag[2] != "think>":
        return ThoughtMarks(tag[1] + tag[2], f"{tag[1]}/{tag[2]}")
    return ThoughtMarks("<think>\n", "\n</think>\n\n", are_known=tag is not None)


def without_space(text: str) -> str:
    return "".join(text.split())


def _loosely(mark: str) -> re.Pattern[str]:
    """Matches the mark, whatever white space a model puts in it or after it."""
    return re.compile("".join(rf"{re.escape(word)}\s*" for word in mark.split()))
