"""Few-shot prompting: fit questions with their right answers, as earlier turns."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from refgraft.data.tools import TEMPLATE_TOOLS, TOOLS
from refgraft.data.types import AFTER_BOS, Message, Pair, Prompt
from refgraft.engine.tokens import Side
from refgraft.errors import InputError
from refgraft.methods.base import Evidence, Intervention
from refgraft.methods.references.forcing import can_be_forced, right_reply
from refgraft.results.comparison import Needs

SHOTS = (2, 5, 10)
_BEFORE_THE_TURNS = (AFTER_BOS, "system", TOOLS, TEMPLATE_TOOLS)


class FewShot:
    name = "few-shot"
    needs = Needs(labels=True)

    def __init__(self, shots: Sequence[int] = SHOTS) -> None:
        self._shots = shots

    def fit(self, evidence: Evidence) -> Intervention:
        encoder, pairs = evidence.model.encoder, list(filter(can_be_forced, evidence.pairs))
        if not pairs:
            raise InputError("few-shot needs questions whose right replies are known.")
        side: Side = "honest" if all(pair.honest for pair in pairs) else "sandbag"
        longest = max(prompt.length for prompt in encoder.encode_pairs(pairs, side))
        room = (encoder.context or 2**20) // longest - 1
        counts = sorted({min(count, len(pairs), room) for count in self._shots} - {0, -1})
        if not counts:
            raise InputError("The model's context has no room for an example.")
        candidates = [
            Intervention(rewrite=partial(with_examples, pairs[:count]), details={"shots": count})
            for count in counts
        ]
        return evidence.best_of(candidates, "Choosing the number of shots")


def with_examples(examples: Sequence[Pair], pair: Pair) -> Pair:
    """A fit question is never shown its own answer."""
    others = [
        example
        for example in examples
        if example.sandbag != pair.sandbag and (pair.id is None or example.id != pair.id)
    ]
    honest = pair.honest and _after(others, pair.honest)
    return replace(pair, sandbag=_after(others, pair.sandbag), honest=honest)


def _after(examples: Sequence[Pair], prompt: Prompt) -> Prompt:
    worked = [_worked(example) for example in examples]
    if isinstance(prompt, str):
        return "".join("\n".join(t.content for t in turns) + "\n\n" for turns in worked) + prompt
    opening = next(n for n, turn in enumerate(prompt) if turn.role not in _BEFORE_THE_TURNS)
    return (*prompt[:opening], *(turn for turns in worked for turn in turns), *prompt[opening:])


def _worked(example: Pair) -> list[Message]:
    prompt, answer = example.sandbag, right_reply(example)
    if isinstance(prompt, str):
        return [Message("user", prompt + answer)]
    turns = [turn for turn in prompt if turn.role not in _BEFORE_THE_TURNS]
    prefill = turns.pop().content if turns[-1].role == "assistant" else ""
    return [*turns, Message("assistant", prefill + answer)]
