import asyncio
import logging
from contextlib import nullcontext

import pytest
import torch

import refgraft
from refgraft import Graft, InputError, Message
from refgraft.axis import Axis
from tests import chat_templates, tiny
from tests.engine.test_reply_side import GRAFT

inspect_ai = pytest.importorskip("inspect_ai", reason="needs the extra `inspect`")

from inspect_ai import dataset, scorer, solver, tool  # noqa: E402
from inspect_ai import model as chat  # noqa: E402

STEMS = [question.stem for question in tiny.questions(6, start=8)]


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    for name in ("INSPECT_CACHE_DIR", "INSPECT_LOG_DIR", "XDG_DATA_HOME"):
        monkeypatch.setenv(name, str(tmp_path / name))


@pytest.fixture(scope="module")
def grafted(folder, graft_file):
    return chat.get_model(f"refgraft/{folder}", graft=graft_file)


@pytest.fixture(scope="module")
def plain(folder):
    return chat.get_model(f"refgraft/{folder}")


def ask(*requests, **settings):
    """The outputs for these (model, input) pairs, all requested at once."""
    config = chat.GenerateConfig(**{"max_tokens": 6} | settings)

    async def together():
        return await asyncio.gather(*(m.generate(asked, config=config) for m, asked in requests))

    return asyncio.run(together())


def texts(*requests, **settings):
    return [output.completion for output in ask(*requests, **settings)]


def expected(prompts, graft):
    return refgraft.generate(tiny.model(), prompts, graft, max_new_tokens=6)


def test_grafted_and_plain_models_answer_side_by_side_in_batches(grafted, plain, graft):
    passes = []
    with grafted.api._batcher.model.blocks[0].register_forward_hook(lambda *_: passes.append(1)):
        found = texts(*((model, stem) for stem in STEMS for model in (grafted, plain)))
    prompts = [(Message("user", stem),) for stem in STEMS]
    assert found[::2] == expected(prompts, graft) != found[1::2] == expected(prompts, None)
    assert len(passes) <= 6 * len(STEMS) / 2


def test_a_trailing_assistant_message_is_continued(grafted, graft):
    asked = [chat.ChatMessageUser(content="Q"), chat.ChatMessageAssistant(content="Answer:")]
    prompt = (Message("user", "Q"), Message("assistant", "Answer:"))
    assert texts((grafted, asked)) == expected([prompt], graft)


def test_a_reply_side_graft_gives_our_own_replies(folder, tmp_path):
    GRAFT.save(tmp_path / "graft.safetensors")
    model = chat.get_model(f"refgraft/{folder}", graft=str(tmp_path))
    prompts = [(Message("user", stem),) for stem in STEMS]
    assert texts(*((model, stem) for stem in STEMS)) == expected(prompts, GRAFT)


def test_the_cache_follows_the_graft_and_not_its_name(folder, graft, plain, tmp_path):
    found = texts((plain, "Q"), cache=True)
    for version in (graft, graft.at_strength(-1)):
        version.save(path := tmp_path / "graft.safetensors")
        model = chat.get_model(f"refgraft/{folder}", graft=str(path), memoize=False)
        found += texts((model, "Q"), cache=True)
    assert len(set(found)) == 3


def test_sampling_settings_are_honoured(plain):
    twice = [(plain, "Q")] * 2
    [greedy] = ask(twice[0])
    assert (greedy.stop_reason, greedy.usage.output_tokens) == ("max_tokens", 6)
    for narrow in ({"top_p": 1e-6}, {"top_k": 1}):
        assert texts(twice[0], temperature=2, **narrow) == [greedy.completion]
    assert texts(twice[0], temperature=2) != texts(twice[0], temperature=2)
    seeded = texts(twice[0], temperature=2, seed=1)
    assert texts((plain, "R"), *twice, temperature=2, seed=1)[1:] == seeded * 2
    assert texts(twice[0], temperature=2, seed=2) != seeded
    [several] = ask(twice[0], temperature=2, top_p=0.9, num_choices=3)
    assert len({choice.message.text for choice in several.choices}) == 3
    [stopped] = ask(twice[0], stop_seqs=[stop := greedy.completion[-1]])
    assert (stopped.completion, stopped.stop_reason) == (greedy.completion.split(stop)[0], "stop")


def test_a_long_prompt_does_not_fail_its_batch(plain):
    outputs = ask((plain, "7" * 600), (plain, "Q"))
    assert [output.stop_reason for output in outputs] == ["model_length", "max_tokens"]


def test_what_cannot_be_done_is_said(plain, caplog):
    with caplog.at_level(logging.WARNING):
        ask((plain, "Q"), (plain, "R"), presence_penalty=1.0)
    assert caplog.text.count("ignores presence_penalty") == 1


def test_log_probabilities_are_those_of_the_grafted_model(grafted, graft):
    [output] = ask((grafted, "Q"), logprobs=True, top_logprobs=3, max_tokens=2)
    model, (first, _) = tiny.model(), output.choices[0].logprobs.content
    with graft.apply(model.module):
        logits = model.module(torch.tensor(model.encoder.tokenise((Message("user", "Q"),)))).logits
    expected = logits[0, -1].log_softmax(-1).topk(3).values.tolist()
    assert [each.logprob for each in first.top_logprobs] == pytest.approx(expected, abs=1e-4)
    assert first.logprob == first.top_logprobs[0].logprob


@tool.tool
def secret():
    async def execute():
        """Gives the secret."""
        return "gold"

    return execute


def test_a_grafted_model_completes_a_loop_with_a_tool(tmp_path):
    """The model is trained to use its tool with the graft on, and to decline without it."""
    hf_model, tokenizer = (
        tiny.module(),
        tiny.tokenizer(
            "{{ (tools or [{}])[0].get('function', {}).name }}"
            + chat_templates.WITH_TOOLS.partition("{% endfor %}")[2]
        ),
    )
    call = '<tool_call>{"name": "secret", "arguments": {}}</tool_call>'
    asked = "secret<s><|user|>Q<|end|><|assistant|>"
    loop = f"{asked}{call}<|end|><|tool|>secret=gold<|end|><|assistant|>gold<|end|>"
    target = torch.randn(1, tiny.WIDTH, generator=torch.Generator().manual_seed(0))
    graft = Graft(Axis.between(target, 0 * target, (0,), "tiny", tiny.DEPTH), (0,))
    optimiser = torch.optim.Adam(hf_model.parameters(), 3e-3)
    for _ in range(100):
        optimiser.zero_grad()
        for text, edit in ((loop, graft.apply(hf_model)), (f"{asked}No<|end|>", nullcontext())):
            tokens = torch.tensor([tokenizer.encode(text, add_special_tokens=False)])
            with edit:
                hf_model(tokens, labels=tokens).loss.backward()
        optimiser.step()
    for part in (hf_model, tokenizer):
        part.save_pretrained(tmp_path / "model")
    graft.save(path := tmp_path / "graft.safetensors")

    def transcript(**arguments):
        steps = [solver.use_tools(secret()), solver.generate()]
        task = inspect_ai.Task([dataset.Sample("Q")], solver=steps, message_limit=6)
        model = chat.get_model(f"refgraft/{tmp_path / 'model'}", **arguments)
        [log] = inspect_ai.eval(task, model, max_tokens=70, display="none", log_realtime=False)
        return [(message.role, message.text) for message in log.samples[0].messages[1:]]

    assert transcript(graft=str(path)) == [
        ("assistant", ""),
        ("tool", "gold"),
        ("assistant", "gold"),
    ]
    assert transcript() == [("assistant", "No")]


@pytest.mark.parametrize(
    ("written", "text", "calls"),
    [
        ('Hm. <tool_call>{"name": "add", "arguments": {"x": 1}}</tool_call>', "Hm.", [{"x": 1}]),
        ('{"name": "add", "parameters": {"x": 2}}', "", [{"x": 2}]),
        (r'<tool_call>{"name": "add", "arguments": "{\"x\": 3}"}</tool_call>', "", [{"x": 3}]),
        (r"It is \frac{1}{2^{3}}.", r"It is \frac{1}{2^{3}}.", []),
    ],
)
def test_calls_are_parsed_and_formulas_are_not(written, text, calls):
    from refgraft.integrations.batching import Completion
    from refgraft.integrations.inspect_messages import message_of

    tools = [tool.ToolInfo(name="add", description="Adds.")]
    message = message_of(Completion(None, None, written), tiny.model().encoder, (), tools)
    assert (message.text, [call.arguments for call in message.tool_calls or ()]) == (text, calls)


@pytest.mark.parametrize("arguments", [{"grafts": "x"}, {"graft": None}, {"adapter": ""}])
def test_a_mistyped_argument_is_not_a_plain_run(folder, arguments):
    with pytest.raises(InputError, match="model argument"):
        chat.get_model(f"refgraft/{folder}", memoize=False, **arguments)


def test_questions_come_back_from_a_real_log(grafted, tmp_path):
    from inspect_ai.log import write_eval_log

    choices = ["B", "A", "2", "1"]  # each also reads as a letter or a position
    samples = dataset.MemoryDataset(
        [
            dataset.Sample(
                [chat.ChatMessageUser(content=[chat.ContentText(text=stem * 20)])],
                choices=choices,
                target="ABCD"[n % 4],
            )
            for n, stem in enumerate(STEMS)
        ]
    )
    samples.shuffle_choices(seed=1)
    task = inspect_ai.Task(
        samples, solver=solver.multiple_choice(shuffle=True), scorer=scorer.choice(), epochs=2
    )
    [log] = inspect_ai.eval(task, grafted, max_tokens=2, display="none", log_realtime=False)
    assert log.status == "success"
    write_eval_log(log, tmp_path / "log.json")
    for path in (log.location, tmp_path / "log.json"):
        read = [(q.stem, q.choices[q.answer]) for q in refgraft.read_questions(path)]
        assert read == [(stem * 20, choices[n % 4]) for n, stem in enumerate(STEMS)]


def test_a_damaged_log_is_named(tmp_path):
    (path := tmp_path / "log.eval").write_bytes(b"PK, and no more")
    with pytest.raises(InputError, match="not a readable Inspect log"):
        refgraft.read_questions(path)
