"""Turn prompts and their continuations into exactly the tokens that a model was trained on."""

import logging
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import Any, Literal

from refgraft.blocks import REPLY_SIDE
from refgraft.data.rendering import OUR_RENDERING, Rendering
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
    starts: tuple[int, ...] = ()  # each sequence's own `start`, where they do not begin alike
    reply_start: int | None = None  # where only a later part of the reply is scored

    def reply_side_of(self, sequence: int) -> int:
        """The first position that a reply-side edit acts on."""
        return max(0, (self.reply_start or self.start_of(sequence)) - REPLY_SIDE)

    def start_of(self, sequence: int) -> int:
        return self.starts[sequence] if self.starts else self.start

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
        self.rendering = OUR_RENDERING
        self._template = ((tokenizer.chat_template, self.rendering), ChatTemplate(tokenizer))

    @contextmanager
    def rendering_as(self, rendering: Rendering) -> Iterator[None]:
        before, self.rendering = self.rendering, rendering
        try:
            yield
        finally:
            self.rendering = before

    @property
    def template(self) -> ChatTemplate:
        current = (self.tokenizer.chat_template, self.rendering)  # a program may set a template
        if self._template[0] != current:
            self._template = (current, ChatTemplate(self.tokenizer, self.rendering))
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
                if pair.choices and pair.scored_ending:
                    encoded.append(self._before_ending(prompt, pair.choices, pair.scored_ending))
                elif pair.choices:
                    encoded.append(self.encode(prompt, pair.choices))
                else:
                    encoded.append(self.teacher_force(prompt, pair.completion or ""))
            except InputError as error:
                raise InputError(f"Question {pair.id}, {side} prompt: {error}") from error
        return encoded

    def encode(self, prompt: Prompt, choices: Sequence[str]) -> Encoded:
        """A forced choice, watched at the prompt's last token."""
        sequences, start = self._in_context(prompt, choices)
        if max(map(len, sequences)) > (self.rendering.longest_sequence or inf):
            return self._unaligned(sequences, [start] * len(sequences))
        self._require_room(sequences)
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
        if len(sequences[0]) > (self.rendering.longest_sequence or inf):
            cut = self._unaligned(sequences, [start])
            sequences, start = cut.sequences, cut.start
        self._require_room(sequences)
        return Encoded(sequences, start, range(start - 1, len(sequences[0]) - 1))

    def _before_ending(self, prompt: Prompt, choices: Sequence[str], ending: str) -> Encoded:
        rows = self.tokenise(prompt, [*choices, *(choice + ending for choice in choices)])
        contexts, wholes = rows[: len(choices)], rows[len(choices) :]
        return self._unaligned(list(map(_after, contexts, wholes)), list(map(len, contexts)))

    def _unaligned(self, sequences: Sequence[Tokens], starts: Sequence[int]) -> Encoded:
        """Sequences that are scored from places of their own, once they are cut to length."""
        most = self.rendering.longest_sequence or max(map(len, sequences))
        cuts = [max(0, len(tokens) - most) for tokens in sequences]
        kept = tuple(tokens[cut:] for tokens, cut in zip(sequences, cuts, strict=True))
        starts = tuple(start - cut for start, cut in zip(starts, cuts, strict=True))
        if min(starts) < 1:
            raise InputError("no token comes before the answer.")
        self._require_room(kept)
        return Encoded(kept, starts[0], range(starts[0] - 1, starts[0]), starts=starts)

    def _in_context(
        self, prompt: Prompt, continuations: Sequence[str]
    ) -> tuple[tuple[Tokens, ...], int]:
        # A continuation may tokenise differently alone, or merge with the end of the prompt.
        alone, *sequences = self.tokenise(prompt, ["", *continuations])
        if self.rendering.splits_after_prompt:
            sequences = [_after(alone, whole) for whole in sequences]
        start = min(min(shared_length(alone, tokens), len(tokens) - 1) for tokens in sequences)
        if start < 1:
            raise InputError("no token comes before the answer.")
        return tuple(sequences), start

    def _require_room(self, sequences: Sequence[Tokens]) -> None:
        longest = max(map(len, sequences)) - 1  # the last token is scored but never fed in
        if self.context and longest > self.context:
            raise InputError(f"{longest:,} tokens, but the model's context holds {self.context:,}.")

    def tokenise(
        self, prompt: Prompt, continuations: Sequence[str] = ("",), *, thinking: bool = False
    ) -> list[Tokens]:
        text = self.render(prompt, thinking=thinking)
        most, is_raw = self.rendering.longest_prompt, isinstance(prompt, str)
        texts = [text + continuation for continuation in (*continuations, *[""] * bool(most))]
        rows = self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        tokens = [self._with_bos(tuple(row), is_raw) for row in rows]
        cut = max(0, len(tokens.pop()) - most) if most else 0
        return [row[cut:] for row in tokens]

    def _with_bos(self, tokens: Tokens, is_raw: bool) -> Tokens:
        bos = self.tokenizer.bos_token_id
        is_lacking = bos is not None and tokens[:1] != (bos,)
        # A chat template writes its own BOS, or leaves it out on purpose.
        is_usual = self._takes_bos and is_lacking and (is_raw or not self.tokenizer.chat_template)
        adds = {"usual": is_usual, "never": False, "once": is_lacking, "again": self._takes_bos}
        return (bos, *tokens) if adds[self.rendering.bos] else tokens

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


def _after(context: Tokens, whole: Tokens) -> Tokens:
    """As lm-eval joins them: the context's own tokens, and then the rest of the whole text's."""
    return context + whole[len(context) :] if len(whole) > len(context) else whole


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
