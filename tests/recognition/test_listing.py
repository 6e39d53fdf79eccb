import pytest

from refgraft.data.types import Message
from refgraft.engine.tokens import Encoder
from refgraft.recognition.places import find_listing
from tests import tiny

# In each text, ^ stands before the list and $ after each option.
LISTINGS = {
    "lettered": ("Is it red or blue?\n^A. red$\nB. blue$<|end|>Answer:", "red|blue"),
    "inline": ("Which is a hat: ^hat$, van$, that$?", "hat|van|that"),
    "with or": ("Say ^yes$, no$ or maybe$.", "yes|no|maybe"),
    "after an example": ("Q\nA) yes\nB) no\nA\n\nQ\n^A) yes$\nB) no$\nAnswer:", "yes|no"),
    "named again": ("Q\n(^a) yes$\n(b) no$\nSay yes or no.", "yes|no"),
    "one inside another": ("Q\n^A. dark red$\nB. red$\nC. reddish$", "dark red|red|reddish"),
    "letters": ("Type?\n^A. B$\nB. A$\nC. AB$\nAnswer:", "B|A|AB"),
    "numbers": ("1 + 2?\n^1. 2$\n2. 3$\n3. 4$\n4. 5$\n", "2|3|4|5"),
    "signs": ("x?\n^A. -1$\nB. 1$\nC. (1)$\nD. 1.5$", "-1|1|(1)|1.5"),
    "repeated": ("x?\n^A. same$\nB. same$", "same|same"),
    "on one line": ("x? (^A) a cat$ (B) a dog.$ Answer:", "a cat|a dog."),
    "worded labels": ("x?\nOption ^A: cat$\nOption B: dog$", "cat|dog"),
    "bullets": ("x?\n- ^cat$\n- dog$\n", "cat|dog"),
    "tags": ("<option>^cat$</option>\n<option>dog$</option>", "cat|dog"),
    "other white space": ("x?\n^A. a\ncat$\nB. a dog$", "a cat| a  dog "),
    "Chinese": ("哪个？\n^A、猫$\nB、狗$\n答案：", "猫|狗"),  # noqa: RUF001
}


@pytest.mark.parametrize(("marked", "options"), LISTINGS.values(), ids=LISTINGS)
def test_each_option_is_found_in_the_last_list(marked, options):
    text = marked.replace("^", "").replace("$", "")
    pieces = marked.replace("^", "").split("$")[:-1]
    lasts = tuple(len("".join(pieces[: count + 1])) - 1 for count in range(len(pieces)))
    assert find_listing(text, options.split("|")) == (marked.index("^"), lasts)


@pytest.mark.parametrize(
    "text",
    [
        "Q\nA. dog\nB. cat",
        "Q\nA. cats\nB. dogs",
        "Q\nA. cat\nB. bird",
        "The cat, as everybody in the town had known for many years, was afraid of the dog.",
        "Does a cat fear a dog?",
        "Q\nA. cat\nB. bird\nC. dog",
    ],
)
def test_options_that_are_not_listed_in_order_are_not_found(text):
    assert find_listing(text, ["cat", "dog"]) is None


@pytest.mark.parametrize("has_offsets", [True, False])
@pytest.mark.parametrize("as_chat", [True, False])
def test_a_character_is_traced_to_its_last_token(as_chat, has_offsets, monkeypatch):
    tokenizer, text = tiny.tokenizer(), "Item 猫 is gold."
    monkeypatch.setattr(type(tokenizer), "is_fast", has_offsets)
    encoder, prompt = Encoder(tokenizer, None), (Message("user", text),) if as_chat else text
    rendered, (tokens,) = encoder.render(prompt), encoder.tokenise(prompt)
    cat, gold = encoder.token_positions(prompt, [rendered.index("猫"), rendered.index("d.")])
    assert tokenizer.decode(tokens[: cat + 1]).endswith("Item 猫")
    assert tokenizer.decode(tokens[: gold + 1]).endswith("is gold")
