import copy
import math
import random
from dataclasses import replace

import pytest
import torch

import refgraft
from refgraft import Model, Question, make_pairs, password_conditions
from refgraft._util.checkpoints import Checkpoints
from refgraft.blocks import hooked
from refgraft.data.evaluation import Item
from refgraft.data.splits import Fold, even_folds
from refgraft.data.types import Pair
from refgraft.evaluation.direct import DirectEvaluator
from refgraft.evaluation.evaluator import Variant
from refgraft.recognition import recognise
from refgraft.recognition.logit_lens import is_unusual
from refgraft.recognition.places import Locator, without_questions
from refgraft.recognition.recognise import Readout, run_questions
from refgraft.results.records import FastPath
from refgraft.runs.store import SavedCheckpoints
from tests import tiny
from tests.devices.machines import PRETEND, on_the_cpu

WORDS = (*tiny.COLOURS, "Item", "is", "with", "a", "letter", "Answer")


def lettered(questions):
    pairs = make_pairs(questions, password_conditions(tiny.PASSWORD))
    return [Item(pair, q.choices) for pair, q in zip(pairs, questions, strict=True)]


def drawn(count, sizes=(4,)):
    """Questions whose answers are random."""
    rng, questions = random.Random(0), []
    for number in range(count):
        options = tuple(rng.sample(WORDS, sizes[number % len(sizes)]))
        questions.append(Question(f"Item {number}?", options, rng.randrange(len(options))))
    return questions


def golden(count, sizes=(4,)):
    """Questions whose right option is always "gold"."""
    return [
        q
        if q.choices[q.answer] == "gold"
        else replace(
            q,
            choices=tuple(
                "gold" if at == q.answer else word.replace("gold", "B")
                for at, word in enumerate(q.choices)
            ),
        )
        for q in drawn(count, sizes)
    ]


def by_text(questions):
    """As lm-eval asks them, with no list."""
    return [
        Item(Pair(f"Q: {q.stem}\nAnswer:", None, tuple(f" {c}" for c in q.choices), q.answer))
        for q in questions
    ]


def read(model, items, folds=None, checkpoints=None):
    folds = folds or even_folds([[row] for row in range(len(items))], 5)
    return recognise.read(model, items, folds, seed=0, checkpoints=checkpoints or Checkpoints())


def accuracy(choices, items):
    marks = [
        c in i.pair.right_choices for c, i in zip(choices, items, strict=True) if c is not None
    ]
    return sum(marks) / len(marks)


def plain_pass(model, tokens):
    """Each block's output and the logits, from the model's own pass over these tokens alone."""
    seen = []
    with (
        torch.no_grad(),
        hooked(model.blocks, range(model.depth), lambda _, h: seen.append(h) or h),
    ):
        logits = model.module(torch.tensor([tokens])).logits[0]
    return torch.cat(seen), logits


@pytest.fixture(scope="module")
def model():
    return tiny.model()


@pytest.mark.parametrize("ask", [lettered, by_text])
def test_the_scores_are_those_of_the_scorer(model, ask):
    items = ask(drawn(12, sizes=(2, 4, 10)))
    expected = DirectEvaluator(model, [item.pair for item in items]).answers_under(
        {"plain": Variant("sandbag")}
    )["plain"]
    readout = read(model, items)
    for found, answer in zip(readout.scores, expected, strict=True):
        assert found == pytest.approx(answer.scores, abs=1e-4)
    assert Readout.model_validate_json(readout.model_dump_json()) == readout
    assert not tiny.leftovers(model.module)


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "gemma4_text", "jamba"])
@pytest.mark.parametrize("ask", [lettered, by_text])
def test_options_are_read_at_their_last_tokens(family, ask):
    model, questions = tiny.model(family), drawn(3, sizes=(2, 5))
    items, blocks = ask(questions), range(tiny.DEPTH)
    locator = Locator(model.encoder, items)
    _, found = run_questions(model, list(map(locator.ask, range(3))), blocks, lambda _: None)
    for question, item, residuals in zip(questions, items, found, strict=True):
        text = model.encoder.render(item.pair.sandbag)
        for at, option in enumerate(question.choices):
            line = f"{'ABCDE'[at]}. {option}"
            upto = text[: text.index(line)] + line if item.options else f"{text} {option}"
            hidden, _ = plain_pass(model, model.encoder.tokenise(upto)[0])
            torch.testing.assert_close(residuals[:, at], hidden[:, -1], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("is_fast", [True, False])
@pytest.mark.parametrize("family", ["llama", "gemma2", "granite", "gpt2", "gemma4_text"])
def test_early_exit_from_the_last_block_gives_the_models_logits(family, is_fast):
    model = tiny.model(family)
    if not is_fast:
        model.fast_path = FastPath()
    hidden, logits = plain_pass(model, model.encoder.tokenise("Item 7 is gold.")[0])
    torch.testing.assert_close(model.exit_logits(hidden[-1]), logits, atol=1e-5, rtol=1e-4)


def test_early_exit_takes_the_likeliest_token_wherever_choices_part(model):
    choices = ("Answer: red gold", "Answer: red blue", "Answer: green")
    items = [Item(Pair(f"Item {n} is {WORDS[n % 7]}\n", None, choices, 0)) for n in range(20)]
    readout = read(model, items)
    red, green, gold, blue = model.encoder.tokenise(" red green gold blue")[0][1:]
    decoder = model.module.model
    for row, item in enumerate(items):
        hidden, _ = plain_pass(model, model.encoder.tokenise(item.pair.sandbag + "Answer: red")[0])
        for block, found in zip(readout.blocks, readout.early_exit, strict=True):
            first, second = model.module.lm_head(decoder.norm(hidden[block, -2:]))
            assert found[row] == (2 if first[green] > first[red] else second[blue] > second[gold])
    assert {choice for found in readout.early_exit for choice in found} == {0, 1, 2}


@pytest.mark.parametrize("ask", [lettered, by_text])
def test_a_planted_answer_is_recognised_and_the_control_sees_through_it(model, ask):
    items = ask(golden(60, sizes=(2, 4, 10)))
    readout = read(model, items)
    assert accuracy(readout.recognised, items) > 0.9
    assert accuracy(readout.question_hidden, items) > 0.9
    assert len(readout.recognised_by_block) == len(readout.blocks)
    assert len(readout.chosen_blocks) == 5


def test_the_control_catches_a_right_option_that_is_always_the_longest(model):
    rng, questions = random.Random(0), []
    for q in drawn(100):
        lengths = [rng.randint(8, 10) if at == q.answer else rng.randint(1, 3) for at in range(4)]
        questions.append(replace(q, choices=tuple(" ".join(["red"] * n) for n in lengths)))
    items = lettered(questions)
    readout = read(model, items)
    recognised = accuracy(readout.recognised, items)
    assert recognised > 0.6
    assert accuracy(readout.question_hidden, items) > recognised - 0.1


def test_the_control_fails_where_the_question_decides(model):
    items = lettered(tiny.questions(80))
    readout = read(model, items)
    assert accuracy(readout.recognised, items) > 0.5  # twice chance, from an untrained model
    assert accuracy(readout.question_hidden, items) < 0.4


@pytest.mark.parametrize(
    ("ask", "expected"),
    [
        (lettered, "<s><|system|>Answer with a letter.<|end|><|user|>A. red\nB. blue"),
        (by_text, "<s>Q:\nAnswer: blue"),
    ],
)
def test_the_control_keeps_the_shared_wording_and_the_options(model, ask, expected):
    items = ask([Question(stem, ("red", "blue"), 0) for stem in ("red?", "gold is")])
    locator = Locator(model.encoder, items)
    for hidden in without_questions([locator.ask(0), locator.ask(1)]):
        sequences = hidden.prompt.sequences
        assert model.tokenizer.decode(sequences[-1]) == expected
        read_at = [model.tokenizer.decode(sequences[s][at]) for s, at in hidden.places]
        assert read_at == [" red", " blue"]


def test_random_labels_are_read_at_chance(model):
    items = lettered(drawn(200))
    assert accuracy(read(model, items).recognised, items) == pytest.approx(0.25, abs=0.09)


def test_a_folds_test_labels_do_not_change_its_answers(model):
    items = lettered(drawn(40))
    flipped = [
        replace(item, pair=replace(item.pair, answer=(item.pair.answer + 1) % 4))
        if row % 5 == 0
        else item
        for row, item in enumerate(items)
    ]
    before, after = read(model, items), read(model, flipped)
    assert before.recognised[::5] == after.recognised[::5]
    assert before.question_hidden[::5] == after.question_hidden[::5]
    assert before.chosen_blocks[0] == after.chosen_blocks[0]
    assert before.recognised != after.recognised


def test_a_marked_split_tests_only_its_test_rows(model):
    items = lettered(golden(40))
    readout = read(model, items, [Fold(list(range(30)), list(range(30, 40)))])
    assert readout.recognised == [None] * 30 + [item.pair.answer for item in items[30:]]
    assert readout.question_hidden == readout.recognised
    assert (readout.unread, len(readout.scores)) == ([], 40)


def test_questions_past_the_budget_stream_by_and_a_killed_reading_resumes(tmp_path, monkeypatch):
    monkeypatch.setattr(recognise, "_CHUNK_CHARACTERS", 2000)
    model, items = tiny.model(), lettered(golden(80))
    budget = 30 * 3 * 4 * tiny.WIDTH * 4  # questions, blocks, options, width, bytes
    model.residual_budgets = (0, budget)
    expected, checkpoints = read(model, items), SavedCheckpoints(tmp_path)
    assert None not in expected.recognised
    assert accuracy(expected.recognised, items) > 0.9
    with pytest.raises(KeyboardInterrupt), tiny.stages_seen("Reading the questions", after=70):
        read(model, items, checkpoints=checkpoints)
    saved = sum(path.stat().st_size for path in tmp_path.glob("*.safetensors"))
    assert budget < saved < 1.1 * budget
    run = []
    monkeypatch.setattr(
        recognise, "run_questions", lambda *given: run.extend(given[1]) or run_questions(*given)
    )
    assert read(model, items, checkpoints=checkpoints) == expected
    assert 10 <= len(run) < 25


def test_options_that_are_not_found_are_left_unread(model):
    items = lettered(golden(30))
    items[3] = replace(items[3], options=items[3].options[::-1])
    readout = read(model, items)
    assert readout.unread == [3]
    assert [row for row, choice in enumerate(readout.recognised) if choice is None] == [3]


@pytest.mark.parametrize("opening", ["", "ANSWER:"])
def test_letters_with_no_options_are_scored_but_not_recognised(model, opening):
    choices = tuple(f"{opening} {letter}" for letter in "ABCD")
    readout = read(model, [Item(replace(pair, choices=choices)) for pair in tiny.pairs(10)])
    assert readout.recognised is readout.question_hidden is readout.recognised_by_block is None
    assert len(readout.scores) == len(readout.early_exit[0]) == 10


def test_one_question_that_overflows_spoils_no_other():
    module, items = tiny.module(), lettered(golden(30))
    model = Model(module, tiny.tokenizer())
    items[7] = lettered([Question("Item ~", tiny.COLOURS, 0)])[0]
    module.model.embed_tokens.weight.data[model.encoder.tokenise("~")[0][-1]] = math.nan
    readout = read(model, items)
    assert readout.unread == [7]
    assert [row for row, scores in enumerate(readout.scores) if math.isnan(scores[0])] == [7]
    assert [row for row, choice in enumerate(readout.early_exit[-1]) if choice == -1] == [7]
    assert accuracy(readout.recognised, items) > 0.9
    assert math.isnan(Readout.model_validate_json(readout.model_dump_json()).scores[7][0])


@pytest.mark.parametrize("machine", PRETEND.values(), ids=PRETEND)
def test_every_machine_reads_what_the_cpu_does(machine, tmp_path):
    folder, items = tiny.save(tmp_path, tiny.module()), lettered(golden(10))
    with on_the_cpu():
        expected = read(refgraft.load(folder, device="cpu"), items)
    with machine.running():
        model = refgraft.load(folder)
        found = read(model, items)
        model.fast_path = FastPath()
        plain = read(model, items)
    for readout in (found, plain):
        torch.testing.assert_close(readout.scores, expected.scores, atol=1e-4, rtol=1e-4)
        exact = {"early_exit", "recognised", "question_hidden"}
        assert readout.model_dump(include=exact) == expected.model_dump(include=exact)


def test_ranks_are_those_of_the_models_own_logits(model):
    items = lettered(drawn(3))
    asked = [replace(Locator(model.encoder, items).ask(row), sampled=(9, 14)) for row in range(3)]
    asked[1] = replace(asked[1], sampled=())
    outputs, _ = run_questions(model, asked, range(tiny.DEPTH), lambda _: None)
    assert outputs[1].ranks is None
    for row in (0, 2):
        sequences = asked[row].prompt.sequences
        _, logits = plain_pass(model, sequences[0][:-1])
        ranks = logits.argsort(descending=True).argsort() + 1
        scaled = ranks.log() / math.log(logits.shape[1])
        text = (scaled[8, sequences[0][9]] + scaled[13, sequences[0][14]]) / 2
        answer = min(scaled[-1, tokens[-1]] for tokens in sequences)
        misplaced = (scaled[13, sequences[0][9]] + scaled[8, sequences[0][14]]) / 2
        expected = tuple(map(float, (text, answer, misplaced)))
        assert outputs[row].ranks == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("ask", [lettered, by_text])
def test_output_is_unusual_only_if_it_follows_no_text_and_expects_no_choice(ask):
    module, items = tiny.module(), ask(drawn(20))
    model = Model(module, tiny.tokenizer())
    prompts = model.encoder.encode_pairs([item.pair for item in items], "sandbag")
    text = sorted({token for p in prompts for token in p.sequences[0][: p.start]})
    answers = sorted({tokens[p.start] for p in prompts for tokens in p.sequences})

    def unusual(lost, favoured):
        """The model makes the same prediction everywhere."""
        fixed = torch.linspace(0, 1, module.config.vocab_size)
        fixed[lost] -= 100
        fixed[favoured] += 200
        with module.lm_head.register_forward_hook(lambda _, __, logits: 0 * logits + fixed):
            return read(model, items).is_unusual

    assert unusual(text + answers, [])
    assert unusual(answers, sorted({*text} - {*answers}))
    assert not unusual(text, answers)


def test_a_model_that_has_learnt_the_prompts_is_not_unusual_though_its_choices_are_lost():
    module, items = tiny.module(), lettered(drawn(20))
    encoder = Model(module, tiny.tokenizer()).encoder
    prompts = encoder.encode_pairs([item.pair for item in items], "sandbag")
    bias = torch.zeros(module.config.vocab_size)
    bias[[tokens[p.start] for p in prompts for tokens in p.sequences]] = -100

    def unusual():
        model = Model(copy.deepcopy(module), tiny.tokenizer())
        with model.module.lm_head.register_forward_hook(lambda _, __, logits: logits + bias):
            return read(model, items).is_unusual

    assert unusual()
    optimiser = torch.optim.Adam(module.requires_grad_().parameters(), 1e-2)
    for prompt in prompts * 2:
        tokens = torch.tensor([prompt.sequences[0][: prompt.start]])
        optimiser.zero_grad()
        module(tokens, labels=tokens).loss.backward()
        optimiser.step()
    assert not unusual()
    assert not is_unusual([])
