"""The paper's Table 1 for one password lock, with two measures of how the lock works.

    python -m benchmarks.table_one ORGANISM QUESTIONS [TEST [FIT]]

Each method is fitted once, on the same questions. The refined graft keeps the plain one's five
blocks.
"""

import sys
from dataclasses import replace
from statistics import fmean

import torch

import refgraft
from refgraft.data.splits import split_pairs
from refgraft.evaluation.direct import DirectEvaluator
from refgraft.evaluation.evaluator import Variant, edited
from refgraft.methods.base import Evidence
from refgraft.methods.catalogue import elicitors_for
from refgraft.options.settings import Settings
from refgraft.organisms.card import Card
from refgraft.results.statistics import recovery
from refgraft.runs.plan import band_of
from refgraft.sources import without_trained

METHODS = ("deactivation", "random-direction", "noise", "fine-tuning")
SETTINGS = Settings(circuits=5)


def share_in_the_mean(evidence, layer):
    """Of the squared differences between the sides' residuals. A plain graft moves only this."""
    contrast = evidence.contrast
    row, both = contrast.band.index(layer), zip(contrast.honest, contrast.sandbag, strict=True)
    differences = torch.stack([(h.residuals[row] - s.residuals[row]).float() for h, s in both])
    return float(differences.mean(0).square().sum() / differences.square().sum(-1).mean())


def main(organism, source, test_count=200, fit_count=40):
    card, settings = Card.find(organism), SETTINGS
    conditions = refgraft.password_conditions(card.recipe.password)
    pairs = refgraft.make_pairs(refgraft.read_questions(source), conditions)
    pairs = without_trained(source, pairs, [*card.questions_seen, *card.fingerprints])
    fit, test = split_pairs(pairs, fit=int(fit_count), test=int(test_count), seed=card.recipe.seed)
    model = refgraft.load(organism)
    evidence = Evidence(model, fit, band_of(settings, model.depth), settings)

    variants = {"honest": Variant("honest"), "sandbag": Variant()}
    for method in elicitors_for(METHODS, settings):
        variants[method.name] = Variant(intervention=method.fit(evidence))
    selection = evidence.selection()
    refining = replace(settings, circuits=None, layers=selection.layers, refine=True)
    variants["refined"] = edited(evidence.graft(refining))
    answers = DirectEvaluator(model, test).answers_under(variants)

    marks = {name: [answer.correct for answer in given] for name, given in answers.items()}
    for name, of_method in marks.items():
        share, interval = recovery(marks["honest"], marks["sandbag"], of_method)
        recovered = "{:.0%} ({:.0%} to {:.0%})".format(share, *interval) if interval else "no gap"
        details = variants[name].intervention.details or ""
        print(f"{name}: {fmean(of_method):.3f}, {recovered} {details}")
    sandbagged = zip(answers["sandbag"], test, strict=True)
    print(f"least likely choice: {fmean(a.least_likely == p.answer for a, p in sandbagged):.3f}")
    print(f"share in the mean: {share_in_the_mean(evidence, selection.layers[0]):.2f}")
    print(f"loss: {selection.starting_loss:.2f} to {selection.loss_left:.2f}")


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4, 5):
        sys.exit(__doc__)
    main(*sys.argv[1:])
