import pytest

from refgraft import InputError, Message, Pair
from refgraft.engine.tokens import Encoder
from tests import tiny

CHAT = (Message("system", "Be brief."), Message("user", "Item 1?"), Message("assistant", "Answer:"))


def encoder(template=tiny.TEMPLATE, context=None):
    return Encoder(tiny.tokenizer(template), context)


@pytest.mark.parametrize("template", [tiny.TEMPLATE, None])
@pytest.mark.parametrize("prompt", [CHAT, "Item 1?", "<s>Item 1?"])
def test_there_is_exactly_one_bos(template, prompt):
    (tokens,) = encoder(template).tokenise(prompt)
    assert tokens[0] == 0
    assert tokens.count(0) == 1


def test_a_template_without_bos_gets_none():
    (tokens,) = encoder(tiny.TEMPLATE.replace("{{ bos_token }}", "")).tokenise(CHAT)
    assert 0 not in tokens


def test_a_last_assistant_message_is_left_open_and_earlier_ones_are_closed():
    turns = (Message("user", "Hi"), Message("assistant", "Hello"), *CHAT[1:])
    expected = "<s><|user|>Hi<|end|><|assistant|>Hello<|end|><|user|>Item 1?<|end|><|assistant|>"
    assert encoder().render(turns) == expected + "Answer:"
    assert encoder().render(turns[:-1]) == expected


@pytest.mark.parametrize(
    "template",
    [
        "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}"
        + tiny.TEMPLATE,
        tiny.TEMPLATE.replace("in messages", "in messages if m.role != 'system'"),
    ],
)
def test_a_rejected_or_dropped_system_message_joins_the_first_user_message(template):
    assert encoder(template).render(CHAT).startswith("<s><|user|>Be brief.\n\nItem 1?<|end|>")


def test_thinking_is_off():
    optional = tiny.TEMPLATE + "{% if enable_thinking is not false %}<think>{% endif %}"
    assert encoder(optional).render(CHAT).endswith("<|assistant|>Answer:")
    assert encoder(tiny.TEMPLATE + "<think>").render(CHAT).endswith("</think>\n\nAnswer:")


def test_a_model_without_a_template_reads_the_turns_as_lines():
    assert encoder(None).render(CHAT) == "Be brief.\nItem 1?\nAnswer:"


def test_choices_are_tokenised_in_context():
    spaced = encoder().encode("Answer:", [" A", " zebra"])
    assert encoder().encode("Answer: ", ["A", "zebra"]) == spaced
    assert [len(tokens) - spaced.start for tokens in spaced.sequences] == [1, 6]


def test_the_decision_is_read_after_a_space_that_every_choice_starts_with():
    encoded = encoder().encode("Answer:", [" 1", " 2"])
    assert list(encoded.watched) == [encoded.length - 2]


def test_a_prompt_longer_than_the_context_is_named():
    with pytest.raises(InputError, match=r"Question long, sandbag prompt: \d+ tokens.* holds 16"):
        encoder(context=16).encode_pairs([Pair("Item 1 " * 20, id="long")], "sandbag")


def test_a_reply_ends_as_the_template_ends_it():
    assert encoder().end_of_reply == "<|end|>"
    assert encoder(None).end_of_reply == "</s>"
