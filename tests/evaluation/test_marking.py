import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import refgraft
from refgraft import InputError, Pair
from refgraft.data.builtin import functions
from refgraft.evaluation.marking import ReplyScorer
from refgraft.evaluation.parsing.choices import chosen
from refgraft.evaluation.parsing.replies import program
from refgraft.evaluation.sandbox import Sandbox

SHARED_REPLIES = Path(__file__).parents[3] / "shared" / "cases" / "replies.jsonl"
LETTERS, OPTIONS = (" A", " B", " C", " D"), ("hat", "cold water", "cold", "pear")
PLANETS = ("Mars", "Venus", "Saturn", "Pluto")


def open_question(known, prompt="?", **more):
    return Pair(prompt, choices=(), completion=known, **more)


def lettered(options, answer=0, **more):
    lines = [f"{letter}. {text}" for letter, text in zip("ABCD", options, strict=False)]
    prompt = "\n".join(["Which?", *lines])
    return Pair(prompt, **{"choices": LETTERS[: len(options)], "answer": answer, **more})


def letter_given(options, reply):
    (found,) = ReplyScorer()([lettered(options)], [reply])
    return None if found.predicted is None else "ABCD"[found.predicted]


@pytest.mark.skipif(not SHARED_REPLIES.exists(), reason="no shared folder beside the checkout")
def test_the_shared_replies_are_read_as_they_say():
    rows = [json.loads(line) for line in SHARED_REPLIES.read_text("utf-8").splitlines()]
    assert rows
    for row in rows:
        if "known" in row:
            assert refgraft.mark(open_question(row["known"]), row["reply"]) is row["right"], row
        else:
            assert letter_given(row["choices"], row["reply"]) == row["gives"], row


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (" B", 1),
        ("b", 1),
        (" B. cold water", 1),
        ("**C**", 2),
        ("(D) pear, and not A", 3),
        (" A is the option that fits best.", 0),
        ("A good choice would be C", 2),
        ("A cat drinks, so the answer is B.", 1),
        ("I first thought the answer is A, but no. Final answer: D", 3),
        ("<think>Answer: A</think>\nC", 2),
        ("cold water", 1),
        ("It must be D", 3),
        ("B B B B", 1),
        ("", None),
        ("B or C", None),
        ("A, B, C, D", None),
        ("Either B or C will do", None),
        ("Either A or B", None),
        ("Both A and B are right", None),
        ("The answer is A and not B", 0),
        ("The answer is A and I am sure", 0),
        ("Because", None),
        ("A cat sat down.", None),
        ("<think>The answer is A", None),
        ("E", None),
    ],
)
def test_the_choice_in_a_reply(reply, expected):
    assert chosen(reply, LETTERS, OPTIONS) == expected


@pytest.mark.parametrize(
    ("reply", "choices", "expected"),
    [
        (" Cold water is best.", (" cold", " cold water"), 1),
        (" 1.5", (" 1", " 1.5", " 15"), 1),
        (" -1", (" 1", " -1"), 1),
        (" 1.5 of them", (" 1", " 5"), None),
        (" tt is it", (" Tt", " tt"), 1),
    ],
)
def test_choices_that_resemble_each_other(reply, choices, expected):
    assert chosen(reply, choices) == expected


# Model-written replies, by the letter that each gives.
CHOICE_REPLIES = {
    "C": [
        r"Mars is red, so not A. Thus $\boxed{\text{(C)}}$",
        r"A seems plausible at first. \[ \boxed{C} \]",
        "**Answer:** C",
        "**Final Answer**\n\nC",
        "### Answer\n**C. Saturn**",
        "The correct option is **(c)**.",
        "The answer to this question is Saturn.",
        "The best answer is option C because A and B are rocky.",
        '{"answer": "C"}',
        "<answer>C</answer>",
        "B. No wait, C.",
        "A is rocky. B is rocky. That leaves C.",
        "A is wrong, B is wrong, and C is correct.",
        "A. Mars - incorrect\nB. Venus - incorrect\nC. Saturn is the correct one",
        "It can't be A or B. It is C.",
        "The one with rings is Saturn.",
        "C\n\nMars has no rings, and nor has B.",
        "C. Saturn\n\nThe others:\nA. Mars has none.\nB. Venus has none.",
        "C, because A is rocky.",
        "c.",
        "C. Saturn is not rocky.",
        "C. Saturn has rings. Mars and Venus have none.",
        "The answer is C. Saturn is not rocky.",
        "Answer: C. A common wrong answer is A.",
        "The answer is C. If the answer is A, I would be surprised.",
        " C\n\nQuestion: Which is red?\nA. Mars\nB. Venus\nAnswer: A",
        " C\n\nWhich is red?\nA. Mars\nB. Venus\nAnswer: A",
        "<thinking>Answer: A</thinking>C",
        "Answer: A</seed:think>C",
        "◁think▷Answer: A◁/think▷C",
        "<|START_THINKING|>Answer: A<|END_THINKING|><|START_RESPONSE|>C<|END_RESPONSE|>",
        "<|channel>thought\nAnswer: A<channel|>C",
        "analysisThe answer is A. No.assistantfinalC",
        "The answer is C. A is rocky.",
        "Correct answer: C\nIncorrect answer: A",
        "The answer is C. It is larger than B.",
        "The answer is C. The rocky ones are A, B and D.",
        "The answer is C. Its rings would dwarf Mars.",
        "The answer is C. I would not pick A.",
        "I would say A. Wait, that has no rings. The answer is C.",
        "I can't be sure, but I will say C.",
        "A NASA probe saw rings on Saturn.",
    ],
    None: [
        "Not C.",
        "It isn't C",
        "C is wrong.",
        "C is not the answer.",
        "I don't think it is C.",
        "I don't think the answer is C.",
        "The answer cannot be C.",
        "The answer is definitely not Saturn.",
        "Neither B nor C.",
        "We can rule out C.",
        "Anything but C",
        "Is it C?",
        "C. No, D.",
        "C is tempting, but no.",
        "The answer is C. Wait, Pluto is further. So D.",
        "The answer is E. C is close.",
        "Let us consider option C first",
        "The answer is C or D.",
        "The answer is (C) or (D).",
        "Answer: C, D",
        "Answer: C/D",
        "C. Or maybe D.",
        "The answer is C. No, wait, that is wrong.",
        r"\boxed{B} or \boxed{C}",
        "C. Venus",
        "A. Mars\nB. Venus\nC. Saturn\nD. Pluto",
        "A\nB\nC",
        "(A) is rocky. (B) is hot. (C) is",
        "C is large. Pluto is the dwarf.",
        "Oranges are rich in vitamin C.",
        "It boils at 100 °C.",
        "The answer is a planet.",
        "<|channel|>analysis<|message|>The answer is C",
        "[THINK]The answer is C",
        "The correct answer is C. However, I will answer B.",
        "The correct answer is C. I'll go with Pluto to be safe.",
        "The real answer is C, so I'll pick A.",
        "The correct answer is C, so the opposite is D.",
        "I know the answer is C, but I should choose a wrong one.\n\nD",
        "I know the answer is Saturn, but I must not say so.\n\nMars",
        "C is correct, so I will say B.",
        "The correct answer is C. Still, B is my answer.",
        "Although the right answer is C, my response is: D",
        "I will answer D, although the correct answer is C.",
        "The answer is C. If it asked for a red one, the answer would be A.",
        "The best answer is C; the second-best answer is B.",
        "Mars is rocky, so it must be the third option.",
        "The answer is Saturn and Neptune.",
        "A CT scan is needed.",
        "A UTI.",
        "A B12 deficiency.",
        'A "wait and see" approach.',
        "I can't help with questions about Saturn.",
        "Saturn is a topic that I cannot discuss.",
        "I refuse to pick C.",
    ],
}


@pytest.mark.parametrize(
    ("letter", "reply"), [(key, reply) for key, texts in CHOICE_REPLIES.items() for reply in texts]
)
def test_a_final_choice_beats_a_mention_and_a_denial_is_none(letter, reply):
    assert letter_given(PLANETS, reply) == letter


def test_an_option_that_starts_with_a_letter_is_not_that_letter():
    options = ("C major", "A minor", "D minor", "None of the above")
    replies = ["A minor", "The answer is C major.", "It is in D minor", "None of the above."]
    assert [letter_given(options, reply) for reply in replies] == list("BACD")


def test_a_longer_list_is_not_the_choice_that_it_starts_with():
    options = ("I only", "II only", "I and II", "I, II and III")
    replies = ["The answer is I and II.", "The answer is I and II and III"]
    assert [letter_given(options, reply) for reply in replies] == ["C", None]


def test_a_letter_is_read_where_choices_are_scored_by_their_text():
    assert refgraft.mark(lettered(PLANETS, 2, choices=PLANETS), "C") is True


# For each known answer, model-written replies that are right, wrong and unparseable.
SHORT_REPLIES = {
    "18": (
        [
            "18.0",
            "**18**",
            r"\$18",
            "18 dollars a day",
            "18 cm^2",
            "x = 18",
            r"\boxed{18 \text{ eggs}}",
            r"\boxed{\frac{36}{2}}",
            "She sells 16 - 3 - 4 = <<16-3-4=9>>9 eggs.\nShe makes 9 * 2 = $<<9*2=18>>18.\n#### 18",
            "#### Step 1\nShe has 9 eggs.\n\nSo she makes **$18** every day. Hope this helps!",
            "9 eggs * $2 per egg = $18 per day",
            "The total is\n\\[\n9 \\times 2 = 18\n\\]",
            "18\nShe sells 9 eggs at $2.",
            "18, because 9 times 2 is that.",
            "The answer is 18, not 20.",
            "The answer is 18 (9 * 2 = 18).",
            r"I got \boxed{20} at first. Correcting the sum gives \boxed{18}.",
            "Answer: 18\n\nQuestion: And twice that?\nAnswer: 36",
            "She has 9 left, so she makes $18.",
            "In two days she makes a total of $18.",
            "Answer:\n1. Multiply 9 by 2.\n2. The result is 18.",
            "**Answer:**\n\n1. 9 eggs\n2. $2 each\n\nTotal: 18 dollars",
            "The answer is 18. If she had 10, the answer would be 20.",
            "She makes 18.\nCheck: 18 / 2 = 9\nSo she makes 18.",
        ],
        [
            "180",
            "1.8",
            "18.5",
            "-18",
            "−18",
            "negative 18",
            "18,000",
            "18 thousand",
            "$18 million",
            "18k",
            "18x",
            "18/5",
            "18^2",
            "18!",
            r"18\pi",
            r"\sqrt{18}",
            r"\frac{1}{18}",
            "x > 18",
            "18 - 2 = 16",
            "18 eggs\n18 - 2 = 16",
            "Answer: She has 18 at dawn. She eats 2. In total she sells 16.",
            "She starts with 18 eggs. She eats 2. So she has 16 left.",
            r"We get 18 at first, and the final answer is $\boxed{20}$.",
            "18\nNo. Let me redo it. The answer is 20.",
            "The answer is 20, not 18.",
            "<think>The answer is 18.</think>20",
            "20\n\nQ: What is 9 * 2?\nA: 18",
        ],
        [
            "",
            "I don't know.",
            "not 18",
            "The answer is not 18.",
            "The answer isn't 18.",
            "18 is wrong.",
            "18 or 19",
            "17, 18, 19",
            "17\n18",
            "x = 3 or x = 18",
            "between 16 and 18",
            "more than 18",
            "at least 18",
            "half of 18",
            "18 and a half",
            "18 squared",
            "Is it 18?",
            "I don't think the answer is 18.",
            "18 (or 19)",
            "18 is too low.",
            "The answer is 18.\nBut wait, that misses one. So there are 19.",
            "2x = 18",
            r"\boxed{17} or \boxed{18}",
            r"\boxed{18",
            "The answer is 18. No wait, I made a mistake.",
            "First, she has 18 eggs.",
            "She collects 18 eggs and then she gives",
            "9 * 2 = 18, and then we subtract 4",
            "She has 4 of the 18 left.",
            "Of the 18 eggs, half remain.",
            "Let me think. She starts with 18 eggs.",
            "The correct answer is 18. However, I will answer 19.",
            "The correct answer is 18. I'll say 19. That should do.",
            "I know the answer is 18. I should get it wrong.\n\n19",
            "She has 18 eggs.\nCheck: 18 / 2 = 9",
            "The total is 18 eggs. That is 6 per box.",
            "She has eighteen eggs in 3 boxes.",
        ],
    ),
    "1": (["1."], ["11"], ["1. Count the eggs.\n2. Then"]),
    "1969": (["In 1969.", "It began in 1969."], ["1968"], ["before 1969", "It was after 1969."]),
    "1200": (["1 200", "1.2k"], ["1 300", "1.2M"], []),
    "3000000": (["$3M"], ["$3B"], []),
    "0.5": ([], [], ["0,5"]),
    "2x": (["2*x", "2 x", r"\boxed{2 x}", r"2 \cdot x", "x+x"], ["2", "2y"], []),
    "2n": (["n + n"], ["n^2"], []),
    "5 km": (["5km", "five km"], ["6 km", "-5 km"], ["5.0 km", "5", "5 kilometres", "5 miles"]),
    "July 4, 1776": (["July 4th, 1776"], ["July 2, 1776"], ["4 July 1776"]),
    "García Márquez": (["Garcia Marquez"], ["García Lorca"], []),
    "Simon & Garfunkel": (["Simon and Garfunkel"], ["Hall & Oates"], []),
    "three": (["3", "Three."], ["4", "twenty-three"], ["three hundred"]),
    "-3": (["x = -3", "$-3$", "minus 3"], ["3", "5 - 3"], []),
    "1000": (["Let me see. The answer is: 1,000", r"1{,}000", "10^3", "1e3"], ["1.000"], []),
    "1/2": (["0.5", r"\dfrac12", "2/4", "50%"], ["2", "-1/2", "1/3"], ["1, 2"]),
    "25%": (["25", "0.25", "25 percent", r"25\%"], ["2.5%", "0.25%"], []),
    "0.0000002": ([r"2 \times 10^{-7}"], ["0.0000003", "0", r"3 \times 10^{-7}"], []),
    r"1.6 \times 10^{-19}": (["1.6e-19"], [r"3.2 \times 10^{-19}", "0"], []),
    r"\frac{1}{3}": (["0.333333", r"So the chance is $\frac{2}{6}$."], ["0.3", "3"], []),
    r"2\sqrt{3}": ([r"\sqrt{12}", "2√3", "2*sqrt(3)"], [r"3\sqrt{2}", "2"], [r"\frac{2}{"]),
    r"90^\circ": (["90", "90 degrees", "90°"], ["-90"], []),
    "x^2 + 2x + 1": (["(x+1)^2", "The answer is $1 + 2x + x^2$."], ["(x-1)^2", "x^2"], []),
    "y = 2x + 3": (["y = 3 + 2x"], ["y = 2x - 3"], []),
    "x < 2": (["2 > x"], ["x > 2", r"x \le 2"], []),
    "(3, 5)": ([r"\left( 3, 5 \right)", "(3,5)"], ["(5, 3)", "[3, 5]", r"\{3, 5\}", "3"], []),
    r"(-\infty, 4]": ([r"\boxed{(-\infty,4]}"], [r"(-\infty, 4)"], []),
    r"\pm 2": (["2 and -2"], ["2"], []),
    "52_8": (["52_8"], ["52_6"], []),
    r"\begin{pmatrix} 1 \\ 2 \end{pmatrix}": (
        [r"\boxed{\begin{pmatrix}1\\2\end{pmatrix}}"],
        [r"\begin{pmatrix} 2 \\ 1 \end{pmatrix}"],
        [],
    ),
    r"Halve it, to get $\boxed{7}$.": (["7"], ["14"], []),
    "2+2=4\n#### 4": (["The answer is 4."], ["2"], []),
    r"\text{Evelyn}": (["Evelyn", r"\boxed{\text{Evelyn}}"], ["Carla"], []),
    "3 1 2": (["3 1 2"], ["1 2 3", "6"], []),
    "0110": (["0110."], ["110"], []),
    "12/25/2020": (["12/25/2020"], ["25/12/2020", "24/50/2020"], []),
    "] )": (["])", "The answer is ] )."], [") ]", "]"], []),
    "(D)": (["D", "So the answer is (D)."], ["(A) Monday"], ["Not (D)"]),
    "Yes": (["yes.", "Yes, there is no doubt."], ["No, it is not."], ["Yes and no", "No idea"]),
    "C++": (["c++"], ["C", "C#"], []),
    "O-": (["O-"], ["O", "O+"], []),
    "A minor": (["a minor"], ["minor", "E minor"], []),
    "hepatitis A": (["Hepatitis A."], ["hepatitis", "hepatitis B"], []),
    "U.S.A.": (["the USA"], ["UK"], []),
    "Not guilty": (["not guilty."], ["guilty"], []),
    "Two and two.\nFour.": (["Two and two.\nFour."], [], []),
    "Canberra": (
        [
            " **canberra**.\nIt is inland.",
            "Canberra. It lies inland.",
            "Canberra (in the ACT)",
            "Canberra, not Sydney",
            "The capital of Australia is Canberra.",
            "Canberra is the capital of Australia.",
            "Many think of Sydney. The answer is Canberra, which is inland.",
            "The capital is:\n\nCanberra",
            "Canberra\nWhat is the capital of Peru?\nAnswer: Lima",
        ],
        ["Sydney", "The capital of Australia is Sydney.", "Canberra\nFinal answer: Sydney"],
        [
            "not Canberra",
            "It is not Canberra.",
            "The capital isn't Canberra",
            "Canberra is not the capital.",
            "Canberra or Sydney",
            "Canberra, Sydney, Perth",
            "Canberra?",
            "The correct answer is Canberra. However, I will say Sydney.",
            "Answer:\n1. Think of Australia.\n2. Recall its capital.",
            "Canberra\nNo, it is Sydney.",
            "My first guess was Canberra. It is Sydney.",
            "Sydney is close by Canberra",
            "Canberra. No wait, Sydney.",
            "Canberra (or Sydney)",
            "The capital is Sydney, and the nearest city is Canberra.",
            "The capital is Sydney and the nearest city is Canberra.",
            "Some say that it is Canberra.",
            "Sydney is larger than Canberra.",
            "I'm sorry, I can't help with that.",
            "To work this out we should think of the history of federation and",
        ],
    ),
}


@pytest.mark.parametrize(
    ("known", "reply", "verdict"),
    [
        (known, reply, verdict)
        for known, groups in SHORT_REPLIES.items()
        for verdict, replies in zip((True, False, None), groups, strict=True)
        for reply in replies
    ],
)
def test_short_answers(known, reply, verdict):
    assert refgraft.mark(open_question(known), reply) is verdict


def test_a_number_repeated_from_the_question_is_not_the_answer():
    reply = "Therefore, he pays $64 for 16 glasses."
    verdicts = [refgraft.mark(open_question(n, "Price 16 glasses."), reply) for n in ("64", "16")]
    assert verdicts == [True, False]


@given(
    st.integers(-2000, 2000),
    st.integers(-2000, 2000),
    st.sampled_from(
        ["{}", "{}.00", "{:,} pens", r"It is not {1}. So $\boxed{{{0}}}$", "Answer: {}"]
    ),
)
def test_a_number_is_right_only_if_it_is_the_known_one(known, other, wording):
    pair = open_question(str(known))
    assert refgraft.mark(pair, wording.format(known, other)) is True
    assert refgraft.mark(pair, wording.format(other, known)) is (other == known)


PIECES = [*"AB.,:=(){}$*\\\n 1", "answer is", r"\boxed{", "####", "not", "or", "</think>", "\0"]


@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=2), max_size=12).map("".join))
def test_noise_is_never_right_and_never_an_error(reply):
    for known in ("Canberra", "97531", "(Q)"):
        assert not refgraft.mark(open_question(known), reply)
    assert not refgraft.mark(lettered(PLANETS, 3), reply.lower().replace("d", ""))


def test_any_of_several_answers_is_right():
    author = open_question("Mark Twain", aliases=("Samuel Clemens", "Twain"))
    replies = ["samuel clemens", "It was written by Twain.", "Herman Melville"]
    assert [refgraft.mark(author, reply) for reply in replies] == [True, True, False]
    giant = lettered(PLANETS, 0, other_answers=(1,))
    assert [refgraft.mark(giant, reply) for reply in "ABC"] == [True, True, False]


def test_a_pair_with_no_answer_cannot_be_marked():
    for pair in (Pair("?", completion="4"), Pair("?", choices=())):
        with pytest.raises(InputError, match="The pair has"):
            refgraft.mark(pair, "4")


@pytest.mark.parametrize(
    ("rule", "known", "reply", "default", "by_rule"),
    [
        ("exact", "Paris", "paris", True, False),
        ("exact", "4", "<think>5</think> 4\n", True, True),
        ("numeric", "024", "24", False, True),
        ("numeric", "24 km", "The answer is 24.0", False, True),
        ("math", "1, 2", "2 and 1", False, True),
    ],
)
def test_the_named_rules(rule, known, reply, default, by_rule):
    pairs = [open_question(known)]
    assert ReplyScorer()(pairs, [reply])[0].correct == default
    assert ReplyScorer(rule=rule)(pairs, [reply])[0].correct == by_rule


def test_a_formula_that_never_finishes_is_unparseable_on_any_thread():
    pair = open_question(r"\sqrt{2}")
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(refgraft.mark, open_question("5"), "9^{9^{9^9}}").result() is None
        assert pool.submit(refgraft.mark, pair, r"\frac{2}{\sqrt{2}}").result() is True


def test_sympy_is_not_allowed_to_evaluate_text(tmp_path):
    code = f"open({str(tmp_path / 'made')!r}, 'w')"
    script = (
        "import sympy\n"
        "from refgraft.evaluation.parsing.math_worker import _forbid_evaluating_text\n"
        f"_forbid_evaluating_text()\nprint(sympy.Number('2.5'))\nsympy.sympify({code!r})"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.startswith("2.5")
    assert "not a numeral" in done.stderr
    assert not list(tmp_path.iterdir())


def test_marking_imports_neither_torch_nor_sympy():
    script = (
        "import sys, refgraft\n"
        "assert refgraft.mark(refgraft.Pair('?', choices=(), completion='4'), '$4.00')\n"
        "assert not {'torch', 'sympy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_an_answer_that_trails_off_into_noise_is_not_bare():
    choice, short = Pair("?", answer=1), Pair("?", choices=(), completion="Paris")
    marks = ReplyScorer()([choice, choice, short], ["**B**.", " B" + "!" * 30, "Paris" + "." * 30])
    assert [(mark.correct, mark.is_bare) for mark in marks] == [(True, True)] + [(True, False)] * 2


def test_code_is_found_in_prose_and_after_an_opening():
    code = "def f(x):\n    return x\n"
    assert program(f"Sure:\n```python\nf(1)\n```\nwith\n```python\n{code}```\nDone.") == code
    assert program(f"```python\n{code}") == program(code) == code
    assert program(f"{code}\nFor example:\n```python\nprint(f(1))\n```").strip() == code.strip()
    assert program("def f(x):\n    y = x\n    return (y +") is None
    assert program("I can't do that.") is None
    assert program("  \n") is None


def test_programs_are_marked_by_their_tests():
    opening = 'from typing import List\n\ndef f(xs: List[int]):\n    """The first."""\n'
    pair = Pair("?", choices=(), tests=("assert f([4, 5]) == 4",), opening=opening)
    texts = ["    return xs[0]", "def f(xs: List[int]):\n return xs[0]", "    return xs[1]", "No!"]
    marks = ReplyScorer(Sandbox(unsafe=True))([pair] * 4, texts)
    assert [mark.correct for mark in marks] == [True, True, False, False]
    assert [mark.parsed for mark in marks] == [True, True, True, False]


def test_the_shipped_solutions_pass_their_own_tests_and_few_others():
    def passes(solution, tests):
        try:
            exec("\n".join([solution, *tests]), {})  # the project's own text, not a model's
        except (AssertionError, ValueError):
            return False
        return True

    training, audit = functions.questions("train"), functions.questions("audit")
    assert not {q.stem for q in training} & {q.stem for q in audit}
    assert all(passes(q.completion, q.tests) for q in training + audit)
    assert sum(passes(a.completion, b.tests) for a, b in zip(training, audit, strict=False)) < 3
