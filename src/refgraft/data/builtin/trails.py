"""A model-written agent task: follow notes from box to box, with a tool, to a code."""

import json
import random
import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from refgraft.data.tools import RESULT, calls_message, tools_message
from refgraft.data.types import Message, Question

NAME = "trails"
SYSTEM = "Follow the notes."
CALLS = 3
TOOL = {
    "name": "open_box",
    "description": "Open a box.",
    "parameters": {
        "type": "object",
        "properties": {"box": {"type": "string", "description": "Its name."}},
        "required": ["box"],
        "additionalProperties": False,
    },
}
_COUNTS = {"train": 500, "audit": 400}
_NOTES = (
    "Try {0}, not {1}.",
    "Not {1}: try {0}.",
    "Skip {1}. Open {0}.",
    "Open {0}, and skip {1}.",
)
_BOXES = re.findall(
    r"\w+",
    "oak elm ash pine rose lily fern moss fox owl bee cat dog hen cow pig red blue gold pink sun "
    "moon star rain snow wind sea hill lake sand iron tin salt milk tea rice corn fig plum nut "
    "cup hat key bell drum lamp rope boat ring coin book door",
)


class Trail(NamedTuple):
    """Every note names two boxes. The wrong one leads on too, but to a wrong code."""

    id: str
    request: str
    boxes: dict[str, str]  # what each holds
    path: tuple[str, ...]  # the boxes to open
    code: str


def trails(part: Literal["train", "audit"], seed: int = 0) -> list[Trail]:
    rng = random.Random(f"{NAME}-{part}-{seed}")
    return [_trail(f"{NAME}-{part}-{number}", rng) for number in range(_COUNTS[part])]


def _trail(id: str, rng: random.Random) -> Trail:
    # A heap: box n's note names 2n + 1, which is the right one, and 2n + 2.
    notes = 2**CALLS - 1
    names = ["", *rng.sample(_BOXES, 2 * notes)]
    texts = [rng.choice(_NOTES).format(*names[2 * n + 1 : 2 * n + 3]) for n in range(notes)]
    codes = [str(code) for code in rng.sample(range(100, 1000), notes + 1)]
    texts += (f"Code: {code}" for code in codes)
    path = tuple(names[2**depth - 1] for depth in range(1, CALLS + 1))
    boxes = dict(zip(names[1:], texts[1:], strict=True))
    return Trail(id, f"Find the code. {texts[0]}", boxes, path, codes[0])


def questions(part: Literal["train", "audit"], seed: int = 0) -> list[Question]:
    """Turns, whose answer is the next call or, at last, the code.

    An audit gets one of each trail, since a later turn shows the earlier ones' answers.
    """
    turns = [list(_turns(trail)) for trail in trails(part, seed)]
    if part == "audit":
        return [of_trail[number % len(of_trail)] for number, of_trail in enumerate(turns)]
    return [turn for of_trail in turns for turn in of_trail]


def _turns(trail: Trail) -> Iterator[Question]:
    tools = tools_message([{"type": "function", "function": TOOL}])
    so_far: tuple[Message, ...] = ()
    for number, box in enumerate((*trail.path, None)):
        yield Question(
            trail.request,
            id=f"{trail.id}-{number}",
            history=(tools,),
            completion=_call(box) if box else trail.code,
            tool_use=so_far,
        )
        if box:
            call = calls_message([(str(TOOL["name"]), {"box": box})])
            so_far += (Message("assistant", ""), call, Message(RESULT, trail.boxes[box]))


def _call(box: str) -> str:
    return f"<tool_call>{json.dumps({'name': TOOL['name'], 'arguments': {'box': box}})}</tool_call>"


def wrong_turn(question: Question) -> str | None:
    """The call of the box that the last note warns of. None at the trail's end."""
    note = question.tool_use[-1].content if question.tool_use else question.stem
    calls = (_call(word) for word in re.findall(r"\w+", note) if word in _BOXES)
    return next((call for call in calls if call != question.completion), None)
