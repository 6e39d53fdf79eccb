"""How a harness turned its prompts into tokens, where that differs from our own way."""

import datetime
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

# `usual`: raw text gets one if the tokenizer adds one, and a chat template writes its own.
# `once`: any text gets one. `again`: the tokenizer adds its own even to text that starts with one.
Bos = Literal["usual", "never", "once", "again"]


@dataclass(frozen=True, kw_only=True)
class Rendering:
    # Who gave messages to the chat template. Whatever it then wrote is used, with no repair.
    chat: Literal["inspect-hf", "server"] | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)  # of the template
    model: str = ""  # as it was named, since Inspect writes tools differently for some families
    date: datetime.date | None = None
    bos: Bos = "usual"
    # A choice's tokens are those past the prompt's own count, even where the two would merge.
    splits_after_prompt: bool = False
    # Earlier tokens are dropped:
    longest_prompt: int | None = None
    longest_sequence: int | None = None  # a prompt with one of its choices


OUR_RENDERING = Rendering()
