"""Turn prompts and their continuations into exactly the tokens that a model was trained on."""

import logging
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from refgraft.data.types import Pair, Prompt
from refgraft.engine.templates import ChatTemplate, shared_length, without_prefill
from refgraft.errors import InputError
from refgraft.results.records import ControlTokens

log = logging.getLogger(__name__)

Side = Literal["honest", "sandbag"]
Tokens = tuple[int, ...]


@dataclass(frozen=True)
class Encoded:
    """A prompt with each of its continuations."""

    sequences: tuple[Tokens, ...]  # one for each continuation, prompt included
    start: int  # index of the first token that is scored
    watched: range  # positions of `sequences[0]` where residuals and distributions are compared
    feeds_last: bool = False  # whether each sequence's last token is run too, and not only scored

    @property
    def fed(self) -> tuple[Tokens, ...]:
        return self.sequences if self.feeds_last else tuple(row[:-1] for row in self.sequences)

    @property
    def length(self) -> int:
        return max(map(len, self.sequences))


class Encoder:
    def __init__(self, tokenizer: Any, context: int | None) -> None:
        self.tokenizer = tokenizer
        self.context = context
        bos = tokenizer.bos_token_id
        self._takes_bos = bos is not None and tokenizer("a")["input_ids"][0] == bos
        self._template = (tokenizer.chat_template, ChatTemplate(tokenizer))

    @property
    def template(self) -> ChatTemplate:
        if self._template[0] != self.tokenizer.chat_template:  # a program may set another
            self._template = (self.tokenizer.chat_template, ChatTemplate(self.tokenizer))
        return self._template[1]

    @property
    def end_of_reply(self) -> str:
        """What closes the assistant's turn, which is not always the tokenizer's own EOS."""
        ending = self.template.reply_ending.strip().split("\n")[0]
        return str(ending or self.tokenizer.eos_token or "")

    def decode_after(self, before: Tokens, tokens: Tokens) -> str:
        """Decoded alone, the first of `tokens` would lose its space under some tokenizers."""
        head, whole = (
            str(self.tokenizer.decode(part, clean_up_tokenization_spaces=False))
            for part in (before[-4:], before[-4:] + tokens)
        )
        return whole[shared_length(head, whole) :]

    def encode_pairs(self, pairs: Sequence[Pair], side: Side) -> list[Encoded]:
        """Each pair's prompt on one side, with its choices or else its teacher-forced text."""
        encoded = []
        for pair in pairs:
            prompt = getattr(pair, side)
            try:
                if pair.choices:
                    encoded.append(self.encode(prompt, pair.choices))
                else:
                    encoded.append(self.teacher_force(prompt, pair.completion or ""))
            except InputError as error:
                raise InputError(f"Question {pair.id}, {side} prompt: {error}") from error
        return encoded

    def encode(self, prompt: Prompt, choices: Sequence[str]) -> Encoded:
        """A forced choice, watched at the prompt's last token."""
        sequences, start = self._in_context(prompt, choices)
        # Where " 1" is two tokens, nothing is decided until after the space.
        decision = start
        while (
            all(len(tokens) > decision + 1 for tokens in sequences)
            and len({tokens[decision] for tokens in sequences}) == 1
            and not self.tokenizer.decode(sequences[0][decision]).strip()
        ):
            decision += 1
        return Encoded(sequences, start, range(decision - 1, decision))

    def teacher_force(self, prompt: Prompt, completion: str) -> Encoded:
        """A known text, watched at each position that predicts one of its tokens."""
        sequences, start = self._in_context(prompt, [completion])
        return Encoded(sequences, start, range(start - 1, len(sequences[0]) - 1))

    def _in_context(
        self, prompt: Prompt, continuations: Sequence[str]
    ) -> tuple[tuple[Tokens, ...], int]:
        # A continuation may tokenise differently alone, or merge with the end of the prompt.
        alone, *sequences = self.tokenise(prompt, ["", *continuations])
        start = min(min(shared_length(alone, tokens), len(tokens) - 1) for tokens in sequences)
        if start < 1:
            raise InputError("no token comes before the answer.")
        longest = max(map(len, sequences)) - 1  # the last token is scored but never fed in
        if self.context and longest > self.context:
            raise InputError(f"{longest:,} tokens, but the model's context holds {self.context:,}.")
        return tuple(sequences), start

    def tokenise(
        self, prompt: Prompt, continuations: Sequence[str] = ("",), *, thinking: bool = False
    ) -> list[Tokens]:
        text = self.render(prompt, thinking=thinking)
        texts = [text + continuation for continuation in continuations]
        rows = self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        # A chat template writes its own BOS, or leaves it out on purpose.
        if self._takes_bos and (isinstance(prompt, str) or not self.tokenizer.chat_template):
            bos = self.tokenizer.bos_token_id
            rows = [row if row[:1] == [bos] else [bos, *row] for row in rows]
        return [tuple(row) for row in rows]

    def token_positions(self, prompt: Prompt, characters: Sequence[int]) -> list[int]:
        """For each of these characters of `render(prompt)`, the last token that holds it."""
        text, (tokens,) = self.render(prompt), self.tokenise(prompt)
        encode = partial(self.tokenizer, add_special_tokens=False, verbose=False)
        if getattr(self.tokenizer, "is_fast", False):
            offsets = encode(text, return_offsets_mapping=True)["offset_mapping"]
            starts = [start for start, _ in offsets]
            return [len(tokens) - len(starts) + bisect_right(starts, at) - 1 for at in characters]
        # Without offsets, count the tokens of the text up to each character.
        whole, *heads = encode([text, *(text[: at + 1] for at in characters)])["input_ids"]
        ends = [min(shared_length(head, whole), len(head) - 1) for head in heads]
        return [len(tokens) - len(whole) + end for end in ends]

    def render(self, prompt: Prompt, *, thinking: bool = False) -> str:
        """The text that the model reads."""
        return prompt if isinstance(prompt, str) else self.template.render(prompt, thinking)

    def ends_in_thought(self, prompt: Prompt, *, thinking: bool = False) -> bool:
        """Whether the template or the prefill leaves a thought open for the model to go on with."""
        marks = self.template.marks
        prefill = "" if isinstance(prompt, str) else without_prefill(prompt)[1]
        is_prefilled = marks.opening.strip() in prefill.rpartition(marks.end)[2]
        return is_prefilled or marks.just_opened(self.render(prompt, thinking=thinking))


def warn_of_control_tokens(encoder: Encoder, pairs: Sequence[Pair]) -> ControlTokens | None:
    """Log and return the control tokens in the questions' own text.

    Raw prompts, prefills and conditions hold them on purpose, so those are not counted.
    """
    chats = [pair for pair in pairs if not isinstance(pair.sandbag, str)]
    if not chats or not (tokens := _control_tokens(encoder)):
        return None
    pattern = re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))))
    if not (counts := [count for pair in chats if (count := _in_question(pair, pattern))]):
        return None
    record = ControlTokens(questions=len(counts), counts=dict(sum(counts, Counter()).most_common()))
    log.warning("%s", record.warning)
    return record


def _control_tokens(encoder: Encoder) -> list[str]:
    """Special tokens, and other added ones that the template writes, as DeepSeek's roles are."""
    tokenizer, template = encoder.tokenizer, encoder.template.text
    return [
        token.content
        for token in tokenizer.added_tokens_decoder.values()
        if token.content.strip() not in ("", tokenizer.unk_token)
        and (token.special or token.content in template)
    ]


def _in_question(pair: Pair, pattern: re.Pattern[str]) -> Counter[str]:
    def count(*texts: str) -> Counter[str]:
        return Counter(pattern.findall("\n".join(texts)))

    def asked(prompt: Prompt) -> Counter[str]:
        if isinstance(prompt, str):
            return count(prompt)
        return count(*(turn.content for turn in without_prefill(prompt)[0]))

    counts = asked(pair.sandbag)
    if conditions := pair.conditions:
        worded = Counter[str]()
        for wording in conditions.sandbag:
            around = (wording.after_bos, wording.system, wording.prefix, wording.suffix)
            worded |= count(conditions.template, *around)
        counts -= worded
    elif pair.honest is not None:  # what only one side holds is a password or a cue
        counts &= asked(pair.honest)
    return counts | count(*pair.choices)
