import pytest
import safetensors.torch
import torch
from peft import LoraConfig, get_peft_model

from refgraft import Graft, InputError
from refgraft.axis import Axis, default_band
from refgraft.blocks import find_blocks, hooked
from tests import tiny

TOKENS = torch.tensor([[0, 70, 80, 90]])


def axis_of(directions):
    directions = torch.as_tensor(directions, dtype=torch.float32)
    return Axis.between(3 * directions, -directions, range(len(directions)), "tiny", tiny.DEPTH)


@pytest.fixture
def graft():
    torch.manual_seed(0)
    return Graft(axis_of(torch.randn(tiny.DEPTH, tiny.WIDTH)), (2, 1))


@pytest.mark.parametrize(("depth", "first"), [(24, 8), (30, 10), (32, 10), (50, 16), (1, 0)])
def test_the_band(depth, first):
    assert default_band(depth) == tuple(range(first, depth))


def test_the_axis_and_its_geometry_on_known_directions():
    axis = axis_of([[2, 0], [-1, 0], [0, 1]])
    assert axis.directions.tolist() == [[1, 0], [-1, 0], [0, 1]]
    assert (axis.locked.tolist(), axis.reference.tolist()) == ([-2, -1, -1], [6, 3, 3])
    assert axis.mean_abs_cosine() == pytest.approx(1 / 3)
    assert axis.effective_rank() == pytest.approx(3**2 / (2**2 + 1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_one_coordinate_is_set_and_the_rest_left(dtype):
    graft = Graft(axis_of([[0, 1, 0]]), (0,))
    hidden = torch.tensor([[5, 6, 7], [1, -2, 1]], dtype=dtype)
    assert graft(0, hidden).dtype == dtype
    assert graft(0, hidden).tolist() == [[5, 3, 7], [1, 3, 1]]
    assert graft.at_strength(0.5)(0, hidden)[:, 1].tolist() == [1, 1]
    assert graft.deactivating()(0, hidden)[:, 1].tolist() == [0, 0]


def test_the_edit_follows_the_activation_to_its_device(graft):
    assert graft(1, torch.empty(2, tiny.WIDTH, device="meta")).is_meta


def test_the_random_control_keeps_layers_and_targets(graft):
    control = graft.randomised(0)
    assert control.layers == graft.layers
    assert torch.equal(control.axis.reference, graft.axis.reference)
    torch.testing.assert_close(control.axis.directions.norm(dim=-1), torch.ones(tiny.DEPTH))
    assert not torch.allclose(control.axis.directions, graft.randomised(1).axis.directions)


def test_saving_keeps_the_whole_axis(graft, tmp_path):
    graft.save(tmp_path / "graft.safetensors")
    loaded = Graft.load(tmp_path)
    assert (loaded.layers, loaded.axis.layers, loaded.axis.model) == ((2, 1), (0, 1, 2, 3), "tiny")
    for name in Axis.TENSORS:
        assert torch.equal(getattr(loaded.axis, name), getattr(graft.axis, name))


@pytest.mark.parametrize("content", [b"", b"text", safetensors.torch.save({"a": torch.ones(1)})])
def test_another_kind_of_file_is_refused(tmp_path, content):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(InputError, match="cannot be read as a graft"):
        Graft.load(tmp_path / "file")


@pytest.mark.parametrize("changes", [{"hidden_size": 32}, {"num_hidden_layers": 5}])
def test_a_model_of_another_shape_is_refused(graft, changes):
    with (
        pytest.raises(InputError, match="4 blocks of width 64"),
        graft.apply(tiny.module(**changes)),
    ):
        pass


def test_generation_is_grafted_at_every_step(graft):
    model = tiny.module()
    plain = model.generate(TOKENS, max_new_tokens=6, do_sample=False)
    coordinates = []

    def look(_layer, hidden):
        coordinates.extend((hidden[0] @ graft.axis.directions[2]).tolist())
        return hidden

    with graft.apply(model), hooked(find_blocks(model), [2], look):
        grafted = model.generate(TOKENS, max_new_tokens=6, do_sample=False)
    assert coordinates == pytest.approx([float(graft.axis.reference[2])] * 9, abs=1e-3)
    assert not torch.equal(grafted, plain)
    assert torch.equal(model.generate(TOKENS, max_new_tokens=6, do_sample=False), plain)


def test_blocks_are_hooked_not_wrapped_and_no_hook_outlives_an_exception(graft):
    model = get_peft_model(tiny.module(), LoraConfig(target_modules=["q_proj"]))
    before, blocks = tiny.snapshot(model), find_blocks(model)

    def fail():
        with graft.apply(model):
            assert tiny.leftovers(model) == [f"base_model.model.model.layers.{i}" for i in (1, 2)]
            assert find_blocks(model) == blocks
            raise ZeroDivisionError

    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            fail()
    assert tiny.snapshot(model) == before
