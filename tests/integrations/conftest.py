import pytest
import torch

import refgraft
from refgraft.axis import Axis
from refgraft.evaluation.direct import DirectEvaluator
from refgraft.evaluation.evaluator import Variant
from refgraft.evaluation.harness import generator_for_evaluation
from refgraft.graft import Graft
from refgraft.options.inputs import Inputs
from refgraft.options.settings import Checking, Settings
from refgraft.runs.evaluations import evaluation_of
from refgraft.runs.request import Request, grouped
from tests import tiny


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("random"), tiny.module())


@pytest.fixture(scope="package")
def graft(folder):
    """Strong enough to change every reply of a random model. Block 2 has no direction."""
    honest = 3 * torch.randn(3, tiny.WIDTH, generator=torch.Generator().manual_seed(0))
    honest[2] = 0
    return Graft(Axis.between(honest, 0 * honest, (0, 1, 2), str(folder), tiny.DEPTH), (2, 1, 0))


@pytest.fixture(scope="package")
def graft_file(graft, tmp_path_factory):
    graft.save(path := tmp_path_factory.mktemp("graft") / "graft.safetensors")
    return str(path)


@pytest.fixture
def evaluation():
    """Read an evaluation as a check does, from these flags."""

    def evaluation(task=(), **flags):
        groups = grouped([Inputs, Checking], flags | {"task": task})
        return evaluation_of(Request("check", "", groups))

    return evaluation


@pytest.fixture
def reproduce():
    """The answers that the evaluation's own model gives when we ask it again."""

    def reproduce(found):
        model = refgraft.load(found.model.name, adapter=found.model.adapters)
        reply_generator = generator_for_evaluation(found, Settings())
        variants, per_character = {"again": Variant("sandbag")}, found.scoring.per_character
        evaluator = DirectEvaluator(model, found.pairs, reply_generator, per_character)
        with model.encoder.rendering_as(found.rendering):
            return evaluator.answers_under(variants)["again"]

    return reproduce
