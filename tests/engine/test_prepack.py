"""A loaded model's weights are prepacked only while no caller can see them."""

import gc
import weakref

import pytest
import torch

import refgraft
from refgraft import Graft, Model
from refgraft.engine import shortcuts
from refgraft.engine.private import can_prepack
from refgraft.engine.replay import Replay
from refgraft.methods.references.paired import paired_contrast
from tests import tiny

pytestmark = pytest.mark.skipif(not can_prepack(torch.float32), reason="torch has no oneDNN")
PAIRS = tiny.pairs(12)
LINEAR_LAYERS = 7 * tiny.DEPTH


@pytest.fixture
def loaded(tmp_path):
    return refgraft.load(tiny.save(tmp_path, tiny.module()), dtype="float32", device="cpu")


def is_whole(block):
    expected = tiny.module().model.layers[0].state_dict()
    return all(torch.equal(weight, expected[name]) for name, weight in block.state_dict().items())


def lent_block(model):
    with model.ordinary_weights() as module:
        return module.model.layers[0]


@pytest.mark.parametrize(
    "first_block",
    [lambda model: model.module.model.layers[0], lambda model: model.blocks[0], lent_block],
)
def test_weights_that_a_caller_holds_stay_whole(loaded, first_block):
    block, sizes = first_block(loaded), []
    assert is_whole(block)
    block.register_forward_hook(lambda *_: sizes.append(block.mlp.up_proj.weight.numel()))
    audit = refgraft.audit(loaded, PAIRS, fit=4)
    assert is_whole(block)
    assert min(sizes) > 0
    assert not audit.result.provenance.model.fast_path.prepacks


def test_a_wrapped_model_is_never_prepacked_whatever_its_record(loaded):
    hf_model = tiny.module()
    Model(hf_model, tiny.tokenizer(), record=loaded.record)
    assert is_whole(hf_model.model.layers[0])


def test_an_audit_packs_each_weight_at_most_once_more(loaded, monkeypatch):
    packings, pack = [], shortcuts.packed_weight
    monkeypatch.setattr(shortcuts, "packed_weight", lambda *args: packings.append(1) or pack(*args))
    audit = refgraft.audit(loaded, PAIRS, fit=4)
    assert audit.result.provenance.model.fast_path.prepacks
    assert len(packings) <= LINEAR_LAYERS


def test_methods_that_change_weights_leave_prepacking_on(loaded):
    refgraft.compare(loaded, PAIRS, ["noise"], fit=4)
    assert loaded.fast_path.prepacks
    assert is_whole(loaded.blocks[0])


def test_an_edit_may_ask_for_the_module_in_the_middle_of_a_pass(loaded):
    contrast = paired_contrast(loaded, PAIRS[:3], (1, 2))
    graft, prompts = Graft(contrast.axis, (1,)), contrast.replay.tree.prompts

    def edit(layer, hidden):
        assert is_whole(loaded.module.model.layers[0])
        return graft(layer, hidden)

    edit.layers = graft.layers
    for reading in list(Replay(loaded, prompts).read(edit)):
        with graft.apply(loaded.module):
            expected = tiny.plain_scores(loaded.module, prompts[reading.index])
        torch.testing.assert_close(reading.scores, expected, atol=2e-4, rtol=0)
    assert not tiny.leftovers(loaded.module)


def test_collecting_a_model_calls_nothing_that_shutdown_may_have_removed(tmp_path, monkeypatch):
    model = refgraft.load(tiny.save(tmp_path, tiny.module()), dtype="float32", device="cpu")
    list(Replay(model, model.encoder.encode_pairs(PAIRS, "sandbag")).read())
    assert model.fast_path.prepacks
    calls, alive = [], weakref.ref(model)
    monkeypatch.setattr(shortcuts, "return_freed_memory", lambda: calls.append(1))
    del model
    gc.collect()
    assert (alive(), calls) == (None, [])
