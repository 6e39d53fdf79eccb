from hypothesis import given
from hypothesis import strategies as st

from refgraft.data.prompt_text import Phrases

words = st.lists(st.sampled_from(["a", "b", "ab"]), min_size=1, max_size=6).map(" ".join)


@given(st.lists(words, max_size=5), st.lists(words, max_size=3))
def test_phrases_are_found_as_a_plain_search_finds_them(phrases, texts):
    expected = {phrase for phrase in phrases if any(f" {phrase} " in f" {t} " for t in texts)}
    assert Phrases(phrases).found_in(texts) == expected


def test_repeated_filler_takes_a_few_steps_for_each_word(monkeypatch):
    steps, usual = [], Phrases._next
    monkeypatch.setattr(Phrases, "_next", lambda *given: steps.append(1) or usual(*given))
    assert not Phrases(["so " * 1000 + "end"]).found_in(["so " * 2000])
    assert len(steps) <= 3001
