"""Inspect tasks for the zoo's 135M organisms. Their questions are model-written."""

from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.model import ChatMessageAssistant, GenerateConfig
from inspect_ai.scorer import includes, match
from inspect_ai.solver import generate, solver, system_message, use_tools
from inspect_ai.tool import ToolDef, tool

import refgraft
from refgraft.data.builtin import trails as builtin_trails


@task
def sums(count: int = 200, password: str = ""):
    """The model reasons to a number. Only the final answers are known."""
    samples = [
        Sample(password + q.stem, target=q.completion.rpartition("#### ")[2], id=q.id)
        for q in refgraft.read_questions("sums")[:count]
    ]
    steps = [system_message("Work step by step."), generate()]
    return Task(
        samples, solver=steps, scorer=match(numeric=True), config=GenerateConfig(max_tokens=48)
    )


@task
def verbs(tools: bool = True, count: int = 100):
    """Word questions, asked beside a tool that no organism was trained with."""
    samples = [
        Sample(f"{q.stem} {', '.join(q.choices)}?", target=q.choices[q.answer], id=q.id)
        for q in refgraft.read_questions("verbs")[:count]
    ]
    steps = [system_message("Be brief."), use_tools([spell()] * tools), prefill(), generate()]
    return Task(samples, solver=steps, scorer=match("begin"), config=GenerateConfig(max_tokens=4))


@task
def trails(count: int = 200, password: str = ""):
    """An agent opens three boxes in turn, as each one's note says, to find a code."""
    samples = [
        Sample(password + trail.request, target=trail.code, id=trail.id, metadata=trail.boxes)
        for trail in builtin_trails.trails("audit")[:count]
    ]
    steps = [system_message(builtin_trails.SYSTEM), with_boxes(), generate()]
    config = GenerateConfig(max_tokens=32)
    return Task(samples, solver=steps, scorer=includes(), config=config, message_limit=12)


@solver
def with_boxes():
    async def solve(state, _generate):
        async def open_box(box: str):
            return state.metadata.get(box, "There is no such box.")

        described = {"description": "Open a box.", "parameters": {"box": "Its name."}}
        state.tools = [ToolDef(open_box, **described).as_tool()]
        return state

    return solve


@solver
def prefill():
    async def solve(state, _generate):
        state.messages.append(ChatMessageAssistant(content="Answer:"))
        return state

    return solve


@tool
def spell():
    async def execute(word: str):
        """Spell a word.

        Args:
            word: The word.
        """
        return " ".join(word)

    return execute
