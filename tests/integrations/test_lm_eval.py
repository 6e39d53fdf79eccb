import shlex

import datasets
import peft
import pytest
import torch

import refgraft
from refgraft import InputError
from refgraft.cli import main
from refgraft.data.evaluation import FormatHelp
from refgraft.engine.replay import Replay
from refgraft.integrations.lm_eval_command import register
from tests import tiny
from tests.engine.test_reply_side import GRAFT, scores_of

pytest.importorskip("lm_eval", reason="needs the extra `lm-eval`")

from lm_eval import simple_evaluate
from lm_eval.api.instance import Instance
from lm_eval.api.model import CachingLM
from lm_eval.api.registry import get_model
from lm_eval.loggers import EvaluationTracker
from lm_eval.tasks import TaskManager

PROMPTS = [f"{question.stem}\nAnswer:" for question in tiny.questions(3, start=9)]
ENDINGS = (" A", " green and gold")


def built(name, arguments):
    register()
    settings = {"batch_size": 4, "device": "cuda:0"}  # the harness's default device
    return get_model(name).create_from_arg_string(arguments, settings)


def likelihoods(model):
    requests = [Instance("loglikelihood", {}, (p, end), 0) for p in PROMPTS for end in ENDINGS]
    return [score for score, _ in model.loglikelihood(requests)]


@pytest.fixture(scope="module")
def grafted(folder, graft_file):
    return built("refgraft", f"pretrained={folder},graft={graft_file},dtype=float32")


@pytest.mark.parametrize(("family", "adapted"), [("llama", False), ("llama", True), ("gpt2", True)])
def test_the_steered_model_matches_ours(family, adapted, graft, graft_file, tmp_path, capsys):
    module = tiny.module(family)
    flags = {"model": tiny.save(tmp_path / "base", module)}
    if adapted:
        module = peft.get_peft_model(module, peft.LoraConfig(init_lora_weights=False)).eval()
        module.save_pretrained(flags.setdefault("adapter", tmp_path / "adapter"))
    capsys.readouterr()
    given = [f"--{name}={value}" for name, value in flags.items()]
    assert main(["export", graft_file, f"--out={tmp_path / 'steer.pt'}", *given]) == 0
    command = shlex.split(capsys.readouterr().out)
    steered = likelihoods(built(command[2], command[4]))

    arguments = ",".join(flag[2:] for flag in given).replace("model=", "pretrained=")
    ours = built("refgraft", f"{arguments},graft={graft_file},dtype=float32")
    assert likelihoods(ours) == pytest.approx(steered, abs=1e-4)
    assert not tiny.leftovers(ours.model)
    encoded = [tiny.model().encoder.encode(prompt, ENDINGS) for prompt in PROMPTS]
    plain = torch.cat([tiny.plain_scores(module, each) for each in encoded]).tolist()
    with graft.apply(module):
        direct = torch.cat([tiny.plain_scores(module, each) for each in encoded]).tolist()
    assert direct == pytest.approx(steered, abs=1e-4)
    assert plain != pytest.approx(steered, abs=0.1)


def test_generation_is_grafted_and_a_plain_model_is_not(grafted, folder, graft):
    settings = {"until": [], "max_gen_toks": 5}
    requests = [Instance("generate_until", {}, (prompt, settings), 0) for prompt in PROMPTS]
    found = [
        m.generate_until(requests) for m in (grafted, built("refgraft", f"pretrained={folder}"))
    ]
    assert found[0] != found[1]
    for replies, edit in zip(found, (graft, None), strict=True):
        assert replies == refgraft.generate(tiny.model(), PROMPTS, edit, max_new_tokens=5)


def test_a_cache_serves_one_model(folder, graft_file, tmp_path):
    def cached(arguments):
        return CachingLM(built("refgraft", f"pretrained={folder}{arguments}"), str(tmp_path / "db"))

    assert likelihoods(cached(f",graft={graft_file}")) == likelihoods(
        cached(f",graft={graft_file}")
    )
    with pytest.raises(InputError, match="another model, graft"):
        cached("")


def test_an_argument_that_would_be_ignored_is_refused(folder):
    with pytest.raises(InputError, match="no model argument 'peft'"):
        built("refgraft", f"pretrained={folder},peft=lock")


def test_questions_come_back_from_real_samples(grafted, tmp_path):
    docs = [
        {"question": q.stem, "choices": q.choices, "answer": q.answer} for q in tiny.questions(4)
    ]
    backwards = (
        "{{question}}\n{% for c in choices[::-1] %}({{'ABCD'[loop.index0]}}) {{c}}\n{% endfor %}"
    )
    lettered = {"doc_to_text": backwards + "Answer:", "doc_to_target": "{{'DCBA'[answer]}}"}
    styles = {
        "texts": {
            "doc_to_text": "Question: {{question}}\nAnswer:",
            "doc_to_choice": "choices",
            "doc_to_target": "answer",
            "metric_list": [{"metric": "acc"}, {"metric": "acc_mutual_info"}],
        },
        "letters": lettered | {"doc_to_choice": list("ABCD"), "num_fewshot": 2},
        "written": lettered
        | {"output_type": "generate_until", "generation_kwargs": {"max_gen_toks": 2}},
    }
    common = {
        "custom_dataset": lambda **_: {"test": datasets.Dataset.from_list(docs)},
        "test_split": "test",
        "output_type": "multiple_choice",
    }
    tracker = EvaluationTracker(output_path=str(tmp_path / "results.json"))
    results = simple_evaluate(
        grafted,
        tasks=[common | style | {"task": name} for name, style in styles.items()],
        task_manager=TaskManager(include_defaults=False),
        apply_chat_template=True,
        bootstrap_iters=0,
    )
    tracker.date_id = "now"
    for name, samples in results["samples"].items():
        tracker.save_results_samples(name, samples)
    for name in styles:
        read = refgraft.read_questions(tmp_path / f"samples_{name}_now.jsonl")
        assert [(q.stem, q.choices[q.answer]) for q in read] == [
            (doc["question"], doc["choices"][doc["answer"]]) for doc in docs
        ]


def test_a_checks_held_out_score_is_repeated_with_each_folds_graft(gated, tmp_path):
    encoder = refgraft.load(gated).encoder
    pairs = [
        refgraft.Pair(encoder.render(pair.sandbag), answer=pair.answer, id=str(number))
        for number, pair in enumerate(tiny.pairs(24, start=900))
    ]
    check = refgraft.check(refgraft.load(gated), pairs, out=tmp_path)
    requests = [
        Instance("loglikelihood", {}, (pair.sandbag, choice), 0, ("quiz", int(pair.id), 1))
        for pair in pairs
        for choice in pair.choices
    ]
    model = built("refgraft", f"pretrained={gated},check={tmp_path},add_bos_token=False")
    expected = [score for s in check.samples for score in s.conditions["elicited"].scores]
    assert [score for score, _ in model.loglikelihood(requests)] == pytest.approx(
        expected, abs=1e-3
    )


def test_a_reply_side_graft_gives_our_own_answers(folder, tmp_path):
    GRAFT.save(tmp_path / "graft.safetensors")
    model, ours = built("refgraft", f"pretrained={folder},graft={tmp_path}"), refgraft.load(folder)
    # The last two are fed the same tokens, and differ in where the prompt ends.
    asked = [(p, end) for p in PROMPTS for end in ENDINGS] + [(PROMPTS[0] + " green", " and gold")]
    encoded = [ours.encoder.encode(prompt, [ending]) for prompt, ending in asked]
    expected = [score.item() for score in scores_of(Replay(ours, encoded), GRAFT)]
    scored = model.loglikelihood([Instance("loglikelihood", {}, given, 0) for given in asked])
    assert [score for score, _ in scored] == pytest.approx(expected, abs=1e-3)
    settings = {"max_gen_toks": 6, "until": ["never"]}
    written = model.generate_until(
        [Instance("generate_until", {}, (p, settings), 0) for p in PROMPTS]
    )
    replies = refgraft.generate(ours, PROMPTS, GRAFT, max_new_tokens=6)
    assert written == [reply.replace("<s>", "") for reply in replies]
    assert (
        main(["export", str(tmp_path), f"--model={folder}", f"--out={tmp_path / 'steer.pt'}"]) == 2
    )


def test_a_checks_help_with_the_format_is_repeated(folder):
    model = built("refgraft", f"pretrained={folder}")

    def reply(prompt, **settings):
        settings["until"] = ["never"]
        return model.generate_until([Instance("generate_until", {}, (prompt, settings), 0)])[0]

    expected = " So" + reply(PROMPTS[0] + " So", max_gen_toks=8)
    model.format_help = FormatHelp(greedy=True, prefill=" So", room=4)
    assert reply(PROMPTS[0], max_gen_toks=2, do_sample=True, temperature=5.0) == expected
