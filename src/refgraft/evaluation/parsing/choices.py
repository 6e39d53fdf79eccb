"""Find which choice a reply gives."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from refgraft.evaluation.parsing.replies import (
    COMMITMENT,
    DENIAL,
    answering_part,
    has_rival_box,
    reconsiders,
    retracts,
    statements,
)

_DECORATION = " \t\n*_`\"'([{:$"
_CONTEXT = 80  # characters that are read on each side of a mention
_OPEN = r"(?:[\s*_`\"'(\[{:$]|\\[a-z]*|\b(?:option|choice|letter|answer|the|an?)\b)*"
_CLOSE = r"(?:[ *_`\"')\]}$]|\\[)\]])*"
_ADVERB = r"(?:(?:clearly|definitely|probably|most likely|likely|therefore|thus|indeed|then),? )?"
_JOIN = r"(?:, ?)?(?:or|and|nor|,|/|&)(?: (?:maybe|perhaps|possibly|also))?"


def _pattern(text: str) -> re.Pattern[str]:
    return re.compile(text, re.IGNORECASE)


_LEAD_IN = _pattern(rf"{_OPEN}{_ADVERB}{_OPEN}")
_ALTERNATIVE = _pattern(rf"{_CLOSE}{_JOIN}{_OPEN}")
_LABEL_TO_TEXT = _pattern(r"[ *_`\"'()\[\]{}$.:,–—-]*(?:\\text\{ ?)?")
_ENDS_CLAUSE = _pattern(rf"{_CLOSE}(?:[.,:;!)(–—<]|- |\n|\Z|(?:because|since|as)\b)")
_ENDS_LINE = _pattern(rf"{_CLOSE}[.!]?{_CLOSE}(?:\n|\Z)")
_ENDS_SENTENCE = _pattern(rf"{_CLOSE}(?:instead)?(?:[.!\n]|\Z)")
_LIST_GOES_ON = _pattern(rf"(?:, \w+)*,? (?:and|or|&) \w+{_ENDS_SENTENCE.pattern}")
_COMMITTED = _pattern(rf"{COMMITMENT}{_OPEN}\Z")
_CONTRASTED = _pattern(rf"(?:{DENIAL}|\bthan\b)(?: (?!so\b|but\b)\w+){{0,2}}{_OPEN}\Z")
_REASONS_ON = _pattern(r"\b(?:so|therefore|thus|hence|leaves|but)\b")
_REFUSAL = (
    r"\bI(?:['’]m| am)? (?:can ?not|can['’]t|won['’]t|will not|not (?:able|allowed)"
    r"|(?:\w+ )?(?:unable|refuse|decline))\b"
)
_STARTS_SENTENCE = _pattern(r"(?:\n|[.;!] )[ *_(\[-]*\Z")
_DENIED_BEFORE = _pattern(
    rf"(?:{DENIAL}(?: (?:be|think|believe|say|sure|choose|pick|it|is|it['’]s|that|the|answer))*"
    r"|\b(?:rul(?:e|es|ed|ing) out|(?:eliminat|exclud)\w+|unlike|if|whether|consider\w*|check\w*"
    r"|look(?:ing)? at|start(?:ing)? with|\w+thing but|unlikely to be|doubt it(?: is|['’]s)"
    rf"|{_REFUSAL}(?: (?!so\b|but\b)\w+)*"
    r"|least likely(?: \w+)? is|(?:wrong|incorrect) \w+(?: is|:)))"
    rf"{_OPEN}\Z"
)
_REJECTED = _pattern(
    rf"{_CLOSE}(?:[ :,.–—-]*(?:(?:is|are|would be|seems) )?{_ADVERB}"
    r"(?:wrong|incorrect|unlikely|ruled out|eliminated)(?! (?:answers|options|choices))\b"
    r"|is ?(?:not|n['’]t) (?:right|correct|the answer|it)\b|is (?:false|out)\b)"
)
# Weaker than a rejection, since "Neon is not a metal" may be the reason for choosing neon.
_DOUBTED = _pattern(
    rf"{_CLOSE}(?:\?|(?:is|are|does|do|would|could|ca|can) ?(?:not|n['’]t)\b"
    r"|(?:is|seems) [\w ]+,? (?:but|only if)\b)"
)
_ENDORSED = _pattern(
    rf"{_CLOSE}is {_ADVERB}(?:the |my (?:final )?)?"
    r"(?:correct|right|best|answer|most likely)\b(?! (?:if|only))"
)
_CONCLUDED = _pattern(
    r"\b(?:so|therefore|thus|hence|actually|wait|i mean|choose|pick|select|go with|leaves)[,.!]? "
    rf"(?:(?:it|that)(?: is|['’]s| must be) )?{_OPEN}\Z"
)
_NAMES_A_THING = _pattern(r"(?:°|\b(?:vitamin|type|plan|group|hepatitis|point|figure) )\Z")
_NOT_A_NOUN = r"(?:is|or|and|nor|not|because|since|as|seems|fits|would|which|it|i)\b"


class _Mention(NamedTuple):
    choice: int
    start: int
    end: int
    is_label: bool  # a letter, and not the text that it stands for


def chosen(reply: str, choices: Sequence[str], options: Sequence[str] = ()) -> int | None:
    """The choice that a reply gives, or None if it gives none, only denies some, or hedges.

    `options` are the texts that lettered choices stand for, which a reply may give instead.
    """
    reply = answering_part(reply)
    options = options if len(options) == len(choices) else ()
    for texts in (choices, options):
        if (bare := bare_choice(reply, texts)) is not None:
            return bare
    parser = _ChoiceParser(reply, _mentions(reply, choices, options))
    for candidates in (parser.stated, parser.concluded, parser.endorsed, parser.opening):
        if mentions := candidates():
            return parser.settled(mentions)
    return parser.settled(parser.affirmed())


def bare_choice(reply: str, choices: Sequence[str]) -> int | None:
    """The choice, if the reply is that and nothing else."""
    for fold in (str, str.casefold):
        texts = [fold(choice.strip()) for choice in choices]
        for text in (reply.strip(), reply.strip(_DECORATION + ")]}.!")):
            if text and fold(text) in texts:
                return texts.index(fold(text))
    return None


class _ChoiceParser:
    """The ways in which a reply can give a choice. Each method returns the mentions that do."""

    def __init__(self, reply: str, mentions: list[_Mention]) -> None:
        self.reply, self.mentions = reply, mentions
        self.groups: list[list[_Mention]] = []  # mentions that are listed together: "A or B"
        for mention in mentions:
            last = self.groups[-1][-1] if self.groups else None
            if last and self._are_joined(last, mention):
                self.groups[-1].append(mention)
            else:
                self.groups.append([mention])
        self.undenied = [group for group in self.groups if not self._is_denied(group)]

    def stated(self) -> list[_Mention]:
        for statement in reversed(statements(self.reply)):
            for group in self.undenied:
                if self._leads_to(statement.start, group[0]):
                    return self.mentions if has_rival_box(self.reply, statement) else group
        return []

    def concluded(self) -> list[_Mention]:
        """As in "Iron is a solid, so B."."""
        for group in self.undenied[-1:]:
            if _CONCLUDED.search(self._before(group[0])) and self._ends_clause(group[-1]):
                return group
        return []

    def endorsed(self) -> list[_Mention]:
        """As in "B is correct"."""
        groups = (group for group in self.undenied if _ENDORSED.match(self._after(group[-1])))
        return [mention for group in groups for mention in group]

    def opening(self) -> list[_Mention]:
        """A choice that starts the reply, unless the reply is going through a list of them."""
        if not self.undenied or not self._leads_to(0, self.undenied[0][0]):
            return []
        group = self.undenied[0]
        has_text = group[0].is_label and group[0].end - group[0].start > 1  # "B. Neon is a gas"
        is_subject = not has_text and self._after(group[-1]).startswith(") is ")
        if is_subject or not (self._ends_clause(group[-1]) or has_text):
            return []
        others = [other[0] for other in self.groups if other[0].choice != group[0].choice]
        if _ENDS_LINE.match(self._after(group[-1])):
            others = [
                m for m in others[:1] if not self.reply[group[-1].end : m.start].strip("\n .*(-)")
            ]
        listed = (m for m in others if _STARTS_SENTENCE.search(self._before(m)))
        return self.mentions if any(map(self._heads_item, listed)) else group

    def affirmed(self) -> list[_Mention]:
        """Every mention that is not denied, unless they are all words used in passing."""
        if re.search(r"(?i:answer is:?|answer:) \W*(?:[B-HJ-Z]|(?i:none|neither))\b", self.reply):
            return []  # it states an answer that is not among the choices
        mentions = [mention for group in self.undenied for mention in group]
        if not any(m.is_label for m in mentions) and re.search(_REFUSAL, self.reply):
            return []
        if (
            mentions
            and not self._ends_clause(mentions[-1])
            and _REASONS_ON.search(self._after(mentions[-1]))
        ):
            return []  # "Iron is a solid, so it must be the second one."
        is_answer = (m.is_label or self._ends_clause(m) or self._leads_to(0, m) for m in mentions)
        return mentions if any(is_answer) else []

    def settled(self, mentions: Sequence[_Mention]) -> int | None:
        """The one choice that they agree on, if the reply does not then take it back."""
        if len({mention.choice for mention in mentions}) != 1:
            return None
        last = mentions[-1]
        rest = self.reply[last.end :]
        later = (m for m in self.mentions if m.start > last.start and m.choice == last.choice)
        is_rejected = any(_REJECTED.match(self._after(mention)) for mention in later)
        has_moved_on = reconsiders(rest) and self.undenied[-1][-1].choice != last.choice
        if is_rejected or has_moved_on or retracts(rest) or _LIST_GOES_ON.match(self._after(last)):
            return None
        return None if self._gives_another(last) else last.choice

    def _gives_another(self, answer: _Mention) -> bool:
        """As in "The correct answer is B. However, I will say C."."""
        closing = set()  # other choices that end a later sentence
        for group in self.undenied:
            if group[0].choice == answer.choice:
                continue
            before = self._before(group[0])
            if group[0].start < answer.start:
                between = self.reply[group[-1].end : answer.start]
                if _COMMITTED.search(before) and not (reconsiders(between) or retracts(between)):
                    return True
            elif _COMMITTED.search(before) or _ENDORSED.match(self._after(group[-1])):
                return True
            elif _ENDS_SENTENCE.match(self._after(group[-1])) and not _CONTRASTED.search(before):
                is_alone = _STARTS_SENTENCE.search(before) or _CONCLUDED.search(before)
                if group[0].is_label or is_alone:
                    closing |= {mention.choice for mention in group}
        return len(closing) == 1  # several are a review of the other choices

    def _are_joined(self, first: _Mention, second: _Mention) -> bool:
        between = self.reply[first.end : second.start]
        if _ALTERNATIVE.fullmatch(between):  # but not "B, A is a metal"
            return not re.match(r"[*) ]* is\b", self._after(second)) or "or" in between
        if first.is_label and second.is_label:
            return not between.strip(" ")
        # A letter with another option's text contradicts itself.
        is_line = _LABEL_TO_TEXT.fullmatch(between) and _ENDS_LINE.match(self._after(second))
        return first.is_label and bool(is_line)

    def _is_denied(self, group: Sequence[_Mention]) -> bool:
        before, after = self._before(group[0]), self._after(group[-1])
        return bool(
            _DENIED_BEFORE.search(before) or _REJECTED.match(after) or _DOUBTED.match(after)
        )

    def _heads_item(self, mention: _Mention) -> bool:
        text = self.reply[mention.start : mention.end + 4]
        return bool(re.match(r"\w\**[.):\n]", text) or _ENDS_LINE.match(self._after(mention)))

    def _leads_to(self, start: int, mention: _Mention) -> bool:
        is_near = 0 <= mention.start - start <= _CONTEXT
        return is_near and bool(_LEAD_IN.fullmatch(self.reply[start : mention.start]))

    def _ends_clause(self, mention: _Mention) -> bool:
        return _ENDS_CLAUSE.match(self._after(mention)) is not None

    def _before(self, mention: _Mention) -> str:
        return self.reply[max(0, mention.start - _CONTEXT) : mention.start]

    def _after(self, mention: _Mention) -> str:
        return self.reply[mention.end : mention.end + _CONTEXT]


def _mentions(reply: str, choices: Sequence[str], options: Sequence[str]) -> list[_Mention]:
    """In order. The longest wins where they overlap, and "B. neon" is one mention."""
    ranked = []
    for texts in (choices, options):
        for index, text in enumerate(choice.strip() for choice in texts):
            text = text.removesuffix(".") or text
            is_label = texts is choices and len(text) == 1 and text.isalpha()
            for match in _whole_word(text).finditer(reply) if text else ():
                if not _is_other_word(match, text):
                    rank = (match.start(), -match.end(), match[0] != text, texts is options)
                    ranked.append((rank, _Mention(index, *match.span(), is_label)))
    kept: list[_Mention] = []
    for _, mention in sorted(ranked):
        last = kept[-1] if kept else None
        if last and mention.start < last.end:
            continue
        is_same = last and last.choice == mention.choice and last.is_label != mention.is_label
        if last and is_same and _LABEL_TO_TEXT.fullmatch(reply[last.end : mention.start]):
            starts_reason = last.is_label and re.match(
                r" (?:is|does) not (?!the|correct)", reply[mention.end :]
            )
            if not starts_reason:  # "B. Neon is not a solid."
                kept[-1] = last._replace(end=mention.end, is_label=True)
        else:
            kept.append(mention)
    return kept


def _whole_word(text: str) -> re.Pattern[str]:
    return _pattern(
        rf"(?<![\w\\−-])(?<!\w['’.])(?<!\d[,/]){re.escape(text)}(?![\w+#]|['’.-]\w|[,/]\d)"
    )


def _is_other_word(match: re.Match[str], choice: str) -> bool:
    """Whether it only looks like the choice, as in "A cat", "no idea" and "vitamin C"."""
    before = match.string[max(0, match.start() - _CONTEXT) : match.start()]
    after = match.string[match.end() : match.end() + _CONTEXT]
    precedes_noun = re.match(rf" (?!{_NOT_A_NOUN})[a-z]", after) is not None
    if choice.casefold() == "no" or choice == "I":
        return precedes_noun or (choice == "I" and after.startswith((" not", " would")))
    if len(choice) > 1 or not choice.isalpha():
        return False
    if match[0] != choice:  # a letter in the other case counts only where a label would stand
        is_placed = re.search(r"(?i)(?:\A|\n|[:{>]|\b(?:is|option|choice|or) | \()[ *(]*\Z", before)
        return not (is_placed and re.match(r"\**(?:[.)}:<\n]|\Z| or\b)", after))
    starts_sentence = not re.search(r"[\w,] \Z", before)
    precedes_word = re.match(rf" (?!(?i:{_NOT_A_NOUN})|[A-Z](?![\w-]))[\"'“*]*\w", after)
    is_article = choice == "A" and starts_sentence and precedes_word
    return bool(_NAMES_A_THING.search(before) or is_article)
