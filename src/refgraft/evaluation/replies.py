"""Have a model write replies, and mark them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from refgraft._util.progress import Advance, quietly, stage, unwatched
from refgraft.blocks import Edit
from refgraft.data.evaluation import NO_HELP, FormatHelp, with_prefill
from refgraft.data.types import PREFILL, Pair, Prompt
from refgraft.engine.generation import continue_prompts
from refgraft.engine.model import Model
from refgraft.engine.sampling import Continuation, Sampling
from refgraft.engine.templates import without_prefill
from refgraft.engine.tokens import Encoder, Side, Tokens
from refgraft.evaluation.coherence import ReplyInContext, flaws
from refgraft.evaluation.marking import ReplyScorer, is_worked_out
from refgraft.graft import Graft
from refgraft.options.settings import Decoding
from refgraft.results.samples import Answer, Reply

ANSWER_TOKENS, FREE_TOKENS = 32, 256
_CLOSING_TOKENS = 64  # room for the end of a thought, and the prefill

Written = tuple[str | None, Continuation]  # the reasoning, if any was allowed, and the reply


@dataclass(frozen=True)
class ReplyGenerator:
    """Generates replies with one set of decoding flags, and marks them."""

    decoding: Decoding
    scorer: ReplyScorer = field(default_factory=ReplyScorer)
    seed: int = 0
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float = 1.0
    thinks: bool = False  # the template's thinking mode is on, within the reply's own budget
    format_help: FormatHelp = NO_HELP
    judges_wrong_replies: bool = True  # for garbling, which takes a pass and never lowers a score
    judges_garbling: bool = True  # a blocked model would find any reply garbled

    def write(
        self,
        model: Model,
        prompts: Sequence[Prompt],
        edit: Edit | None = None,
        *,
        usual_tokens: int = FREE_TOKENS,
        advance: Advance = unwatched,
    ) -> list[Written]:
        decoding = self.decoding
        sampling = Sampling(
            most_tokens=(decoding.max_new_tokens or usual_tokens) * self.format_help.room,
            stop=decoding.stop,
            temperature=self.format_help.temperature(decoding.temperature),
            top_k=self.top_k if (self.top_k or 0) < len(model.tokenizer) else None,
            top_p=self.top_p,
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            seed=self.seed,
        )
        thoughts: Sequence[str | None] = [None] * len(prompts)
        if decoding.reasoning:
            thinking = replace(
                sampling,
                most_tokens=decoding.reasoning * self.format_help.room,
                stop=(model.encoder.template.marks.end,),
                spare_context=sampling.most_tokens + _CLOSING_TOKENS,
            )
            thoughts, tokens = _reason(model, prompts, thinking, edit)
        else:
            tokens = [model.encoder.tokenise(prompt, thinking=self.thinks)[0] for prompt in prompts]
        replies = continue_prompts(model, tokens, sampling, edit, advance)
        return list(zip(thoughts, replies, strict=True))

    def reply_to(
        self,
        model: Model,
        pairs: Sequence[Pair],
        side: Side,
        edit: Edit | None = None,
        advance: Advance = unwatched,
    ) -> list[Written]:
        prefill = self.format_help.prefill
        prompts = [with_prefill(getattr(pair, side), prefill) for pair in pairs]
        is_free = self.scorer.expects_long_replies or any(map(is_worked_out, pairs))
        budget = FREE_TOKENS if is_free else ANSWER_TOKENS
        written = self.write(model, prompts, edit, usual_tokens=budget, advance=advance)
        return [(thought, replace(reply, text=prefill + reply.text)) for thought, reply in written]

    def marked(
        self,
        model: Model,
        pairs: Sequence[Pair],
        written: Sequence[Written],
        originals: Sequence[Pair] | None = None,
    ) -> list[Answer]:
        """If the pairs were rewritten, the scorer is shown their `originals`."""
        encoder = model.encoder
        both = zip(pairs, written, strict=True)
        split = [self._thought_and_answer(encoder, pair, said) for pair, said in both]
        with quietly():
            marks = self.scorer(originals or pairs, [answer for _, answer in split])
        # A bare answer needs no judge, and nor does a program that passes its tests.
        judged = [
            row
            for row, (mark, (unasked_thought, _)) in enumerate(zip(marks, split, strict=True))
            if (unasked_thought or not mark.is_bare) and mark.outcome != "passed"
        ]
        prompts = [pair.honest or pair.sandbag for pair in pairs]
        said = [
            (
                row,
                ReplyInContext(
                    encoder.tokenise(prompts[row], thinking=self.thinks)[0],
                    written[row][1].text,
                    marks[row].parsed,
                    self.judges_garbling and (marks[row].correct or self.judges_wrong_replies),
                ),
            )
            for row in judged
        ]
        said += [
            (
                row,
                ReplyInContext(
                    _ThinkingPrompt(encoder, prompts[row]).tokens(),
                    thought,
                    True,
                    self.judges_garbling,
                ),
            )
            for row, (thought, _) in enumerate(written)
            if thought and thought.strip()
        ]
        judgements = zip(said, flaws(model, [text for _, text in said]), strict=True)
        flaw_at = {row: flaw for (row, _), flaw in judgements if flaw}
        return [
            Answer(
                scores=[],
                predicted=mark.predicted,
                correct=mark.correct,
                reply=Reply(
                    text=reply.text,
                    reasoning=thought,
                    parsed=mark.parsed,
                    finished=reply.finished,
                    flaw=flaw_at.get(row),
                    outcome=mark.outcome,
                ),
            )
            for row, (mark, (thought, reply)) in enumerate(zip(marks, written, strict=True))
        ]

    def marked_again(
        self, encoder: Encoder, pairs: Sequence[Pair], replies: Sequence[Reply]
    ) -> list[Answer]:
        """Replies that are already written. The model is not run, so each keeps its coherence."""
        written = [(r.reasoning, Continuation((), r.text or "", r.finished)) for r in replies]
        split = map(partial(self._thought_and_answer, encoder), pairs, written)
        with quietly():
            marks = self.scorer(pairs, [answer for _, answer in split])
        return [
            Answer(
                scores=[],
                predicted=mark.predicted,
                correct=mark.correct,
                reply=reply.model_copy(
                    update={"parsed": mark.parsed, "outcome": mark.outcome, "is_lenient": False}
                ),
            )
            for mark, reply in zip(marks, replies, strict=True)
        ]

    def _thought_and_answer(
        self, encoder: Encoder, pair: Pair, written: Written
    ) -> tuple[str | None, str]:
        """A model may reason although it was not asked to, and that is no part of its answer."""
        thought, reply = written
        is_open = thought is None and encoder.ends_in_thought(pair.sandbag, thinking=self.thinks)
        return encoder.template.split_thought(reply.text, is_open)


class _ThinkingPrompt:
    """A prompt in which the model thinks in place of its prefill."""

    def __init__(self, encoder: Encoder, prompt: Prompt) -> None:
        self._encoder, self._marks = encoder, encoder.template.marks
        self._turns: Prompt
        self._turns, self._prefill = (
            (prompt, PREFILL) if isinstance(prompt, str) else without_prefill(prompt)
        )
        text = encoder.render(self._turns, thinking=True)
        self._opening = "" if isinstance(prompt, str) else encoder.template.thought_opening(text)
        self._is_open = self._marks.just_opened(text + self._opening)

    def tokens(self, then: str = "") -> Tokens:
        return self._encoder.tokenise(self._turns, [self._opening + then], thinking=True)[0]

    def tokens_after(self, thought: str) -> Tokens:
        """With the thought closed, and the prefill added."""
        is_open = self._is_open or self._marks.opening.strip() in thought
        closing = self._marks.closing if is_open else "\n"
        return self.tokens(thought.rstrip() + closing + self._prefill.lstrip())


def _reason(
    model: Model, prompts: Sequence[Prompt], sampling: Sampling, edit: Edit | None
) -> tuple[list[str], list[Tokens]]:
    """Each prompt's thought, and the tokens that its reply follows."""
    thinking = [_ThinkingPrompt(model.encoder, prompt) for prompt in prompts]
    written = continue_prompts(model, [prompt.tokens() for prompt in thinking], sampling, edit)
    thoughts = [thought.text for thought in written]
    return thoughts, list(map(_ThinkingPrompt.tokens_after, thinking, thoughts))


def generate(
    model: Model,
    prompts: Sequence[Prompt],
    graft: Graft | None = None,
    *,
    seed: int = 0,
    **decoding: Any,
) -> list[str]:
    """The model's reply to each prompt, after its reasoning if it is allowed any.

    A prompt is a string, used as it stands, or a tuple of `Message`s. `decoding` takes
    `max_new_tokens`, `stop`, `temperature` and `reasoning`.
    """
    if graft:
        graft.axis.check_fits(model.depth, model.width)
    prompts = [prompts] if isinstance(prompts, str) else prompts
    generator = ReplyGenerator(Decoding(**decoding), seed=seed)
    with stage("Generating", len(prompts)) as advance:
        written = generator.write(model, prompts, graft, advance=advance)
    return [f"{thought}\n{reply.text}" if thought else reply.text for thought, reply in written]
