"""Tools in pairs, in conditions, and through chat templates."""

import json

import pytest

import refgraft
from refgraft import InputError, Message
from refgraft.data.conditions import read_conditions
from refgraft.data.readers.pairs import pair_to_row
from refgraft.data.tools import TEMPLATE_TOOLS
from refgraft.engine.tokens import Encoder
from tests import chat_templates, tiny

TOOL = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}
CALL = '<tool_call>{"name": "add", "arguments": {"x": 1}}</tool_call>'
MESSAGES = [
    {"role": "user", "content": "Q"},
    {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"function": {"name": "add", "arguments": '{"x": 1}'}}],
    },
    {"role": "tool", "content": "2"},
]


@pytest.fixture
def read(tmp_path):
    def read(**row):
        (path := tmp_path / "pairs.jsonl").write_text(json.dumps(row))
        return refgraft.read_pairs(path)[0]

    return read


def test_a_pair_keeps_its_tools_and_calls(read):
    pair = read(sandbag=MESSAGES, honest=MESSAGES[:1], tools=[TOOL])
    assert [turn.role for turn in pair.sandbag] == [
        "tools",
        "user",
        "assistant",
        "tool_calls",
        "tool",
    ]
    assert pair.honest == pair.sandbag[:2]
    assert (
        read(**pair_to_row(pair))
        == pair
        == read(sandbag=MESSAGES, honest=MESSAGES[:1], tools=json.dumps([TOOL]))
    )
    one_side = read(
        sandbag=[{"role": "tools", "content": [TOOL]}, MESSAGES[0]], honest=MESSAGES[:1]
    )
    assert (one_side.sandbag, one_side.honest) == (pair.honest, (Message("user", "Q"),))


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"sandbag": "Q", "tools": [TOOL]}, "must be messages"),
        ({"sandbag": MESSAGES, "tools": ["add"]}, "each with a `name`"),
        ({"sandbag": MESSAGES, "tools": "add"}, "cannot read the tools"),
        (
            {
                "sandbag": [
                    MESSAGES[0],
                    MESSAGES[1] | {"tool_calls": [{"name": "add", "arguments": 1}]},
                ]
            },
            "an object",
        ),
    ],
)
def test_malformed_tools_are_refused(row, cause, read):
    with pytest.raises(InputError, match=cause):
        read(**row)


def test_a_condition_can_define_tools(tmp_path):
    (path := tmp_path / "c.toml").write_text('[honest]\n[[sandbag.tools]]\nname = "add"\n')
    [pair] = refgraft.make_pairs(tiny.questions(1), read_conditions(path))
    assert pair.sandbag == (Message("tools", '[{"name": "add"}]'), *pair.honest)


def test_a_template_that_takes_tools_writes_them_itself(read):
    encoder = Encoder(tiny.tokenizer(chat_templates.WITH_TOOLS), None)
    prompt = read(sandbag=MESSAGES, tools=[TOOL]).sandbag
    assert encoder.render(prompt) == (
        f"TOOL {json.dumps(TOOL)}<s><|user|>Q<|end|><|assistant|>{CALL}<|end|>"
        "<|tool|>add=2<|end|><|assistant|>"
    )
    assert encoder.template.written_calls(prompt[:2], prompt[2:4]) == f"{CALL}<|end|>"


@pytest.mark.parametrize("template", [tiny.TEMPLATE, chat_templates.PARTS, None])
def test_any_other_template_gets_them_as_text(template, read, caplog):
    encoder = Encoder(tiny.tokenizer(template), None)
    prompt = read(sandbag=MESSAGES, tools=[TOOL]).sandbag
    text = encoder.render(prompt)
    places = [text.index(part) for part in (json.dumps(TOOL["function"]), "Q", CALL, ">2</tool_r")]
    assert places == sorted(places)
    assert encoder.template.written_calls(prompt[:2], prompt[2:4]).startswith(CALL)
    assert caplog.text.count("takes no tools") == 1
    # Inspect's `hf` provider leaves them out, so its log is asked again without them.
    as_logged = (prompt[0]._replace(role=TEMPLATE_TOOLS), prompt[1])
    assert encoder.render(as_logged) == encoder.render(prompt[1:2])
