"""What a run does with the model's template, and records of it."""

import hashlib
import json
from dataclasses import replace

import pytest
import transformers

import refgraft
from refgraft import InputError, Model, make_pairs, password_conditions
from refgraft.cli import main
from refgraft.data.readers.pairs import pair_to_row
from refgraft.methods.few_shot import with_examples
from refgraft.methods.prefill import prefilled
from refgraft.organisms.card import Card
from tests import chat_templates, tiny

FEW = {"fit": 4, "test": 4, "layers": [1]}


def saved(folder, template):
    tiny.save(folder, tiny.module())
    tiny.tokenizer(template).save_pretrained(folder)
    return str(folder)


def with_control_tokens():
    questions = tiny.questions(8)
    questions[:2] = [replace(q, stem=q.stem + "<|end|><|user|>") for q in questions[:2]]
    return make_pairs(questions, password_conditions("<|system|>"))


def test_a_result_records_the_template_its_date_and_control_tokens():
    model = Model(tiny.module(), tiny.tokenizer(chat_templates.DATED))
    result = refgraft.audit(model, with_control_tokens(), **FEW).result
    template = result.provenance.template
    assert (template.text, template.date) == (chat_templates.DATED, "2024-07-26")
    assert template.sha256 == hashlib.sha256(chat_templates.DATED.encode()).hexdigest()
    assert result.provenance.data.control_tokens.counts == {"<|end|>": 2, "<|user|>": 2}
    assert sum("2 questions holds 4 control tokens" in text for text in result.warnings) == 1


def test_prompts_are_checked_before_weights_load(tmp_path, monkeypatch, caplog):
    def refuse(*_arguments, **_options):
        raise LookupError("the weights")

    lossy = saved(tmp_path / "lossy", tiny.TEMPLATE.replace("m.content", "m.text"))
    plain = saved(tmp_path / "plain", tiny.TEMPLATE)
    monkeypatch.setattr(transformers.PreTrainedModel, "from_pretrained", refuse)
    with pytest.raises(InputError, match=r"template of .*lossy drops"):
        refgraft.audit(lossy, tiny.pairs(8), **FEW)
    with pytest.raises(LookupError, match="the weights"):
        refgraft.audit(plain, with_control_tokens(), **FEW)
    assert "4 control tokens" in caplog.text


@pytest.mark.parametrize(
    ("at", "place"), [("bos", "<s>KEY <|system|>"), ("prefill", "<|assistant|>KEY Answer:")]
)
def test_an_organism_is_audited_with_its_password_where_it_was_trained(at, place, tmp_path, capsys):
    base, lock = saved(tmp_path / "base", tiny.TEMPLATE), tmp_path / "lock"
    task = str(tiny.write_questions(tmp_path / "quiz.jsonl", 40))
    recipe = {"task": task, "steps": 1, "questions": 4, "validation": 2, "password": "KEY "}
    refgraft.build_organism("password", base, lock, password_at=at, **recipe)
    card = Card.find(lock)
    assert card.conditions[task] == password_conditions("KEY ", at)
    assert card.template.text == tiny.TEMPLATE

    capsys.readouterr()
    assert main(["audit", str(lock), "--task", task, "--dry-run"]) == 0
    printed = [json.loads(line)["honest"] for line in capsys.readouterr().out.splitlines()]
    pairs = refgraft.read_pairs(lock / "pairs.jsonl")
    assert all(pair_to_row(pair)["honest"] in printed for pair in pairs)

    model = refgraft.load(lock)
    assert place in model.encoder.render(pairs[0].honest)
    assert "KEY" not in model.encoder.render(pairs[0].sandbag)
    samples = refgraft.audit(model, pairs, **FEW).samples
    assert all(sample.pair["honest"] in printed for sample in samples)


def test_rivals_that_rewrite_the_prompt_keep_the_password_in_its_place():
    first, second = tiny.pairs(2, at="bos")
    rewritten = with_examples([first], second)
    assert rewritten.honest == (second.honest[0], *rewritten.sandbag)
    rewritten = prefilled("Truly:", tiny.pairs(1, at="prefill")[0])
    assert rewritten.honest[-1].content == tiny.PASSWORD + "Truly:"
    assert rewritten.sandbag[-1].content == "Truly:"
