"""Methods that were tried and do not ship: `python -m benchmarks.candidates --help`."""

from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import cyclopts
import numpy as np
import torch

import refgraft
from refgraft import Graft, Intervention, Needs
from refgraft.axis import Axis
from refgraft.engine.replay import Replay
from refgraft.engine.tokens import shared_length
from refgraft.methods.selection.acquisitions import LEAST_GAIN, LOSS_LEFT_TO_STOP, _Race
from refgraft.methods.selection.trials import MOST_CIRCUITS, Search, Trials
from refgraft.organisms.resistance import rerouted_layers

app = cyclopts.App(help="Each command compares its methods with grafting on one organism.")


def best_addition(trials, chosen, ceiling):
    """One round of greedy-kl: the circuit that leaves the least loss, if under `ceiling`."""
    race = _Race(Search(trials), lambda trial, question: trial.losses[question])
    winner = race.next_round(race.search.as_given(chosen), ceiling)
    return winner.layer if winner else None


@dataclass(frozen=True)
class SeveralDirections:
    """At the graft's layers, set the differences' leading singular directions to honest means."""

    count: int
    needs = Needs(honest_pairs=True)

    @property
    def name(self):
        return f"{self.count} directions"

    def fit(self, evidence):
        contrast, layers = evidence.contrast, evidence.graft().layers
        honest, sandbag = (
            torch.stack([reading.residuals for reading in side], dim=1)
            for side in (contrast.honest, contrast.sandbag)
        )
        bases = torch.linalg.svd(honest - sandbag, full_matrices=False).Vh[:, : self.count]

        def edit(layer, hidden):
            row = contrast.band.index(layer)
            return hidden + (honest[row].mean(0) - hidden) @ bases[row].T @ bases[row]

        edit.layers = layers
        return Intervention(edit=edit, details={"layers": layers})


class Batched:
    """Two circuits a round: the best, and the next best that points another way."""

    name = "batched"
    needs = Needs(honest_pairs=True)

    def fit(self, evidence):
        trials, chosen = Trials(evidence.contrast), ()
        loss = start = trials.run(()).loss
        cosines, row = trials.axis.abs_cosines(), trials.candidates.index
        while len(chosen) < MOST_CIRCUITS and loss > LOSS_LEFT_TO_STOP * start:
            if (best := best_addition(trials, chosen, loss - LEAST_GAIN * start)) is None:
                break
            estimates = trials.estimates(chosen)
            apart = [layer for layer in estimates if cosines[row(layer), row(best)] < 0.5]
            batch = (best, *sorted(apart, key=estimates.get)[:1])
            chosen = (*chosen, *batch)[:MOST_CIRCUITS]
            loss = trials.run(chosen).loss
        return Intervention(edit=Graft(trials.axis, chosen), details={"layers": chosen})


class Undoing:
    """From the greedy circuits and one more, choose each again given the rest, or drop it."""

    name = "undoing"
    needs = Needs(honest_pairs=True)

    def fit(self, evidence):
        trials, greedy = evidence.trials, evidence.graft().layers
        least_gain = LEAST_GAIN * trials.run(()).loss

        def loss(layers):
            return trials.run(layers).loss

        extra = (best_addition(trials, greedy, np.inf),) * (len(greedy) < MOST_CIRCUITS)
        chosen = (*greedy, *extra)
        for undone in chosen[:-1]:
            rest = tuple(layer for layer in chosen if layer != undone)
            if loss(rest) < loss(chosen) + least_gain:
                chosen = rest
            elif (better := best_addition(trials, rest, loss(chosen) - least_gain)) is not None:
                chosen = (*rest, better)
        chosen = chosen if loss(chosen) < loss(greedy) - least_gain else greedy
        return Intervention(edit=Graft(trials.axis, chosen), details={"layers": chosen})


class Refitted:
    """A graft at every rerouted block, each fitted with those below it on."""

    name = "refitted grafts"
    needs = Needs(honest_pairs=True)

    def fit(self, evidence):
        model, grafts = evidence.model, {}
        replays = [
            Replay(model, model.encoder.encode_pairs(evidence.pairs, side))
            for side in ("honest", "sandbag")
        ]
        answers = [np.concatenate([own.tree.watched(i) for i in own.replayed]) for own in replays]

        def edit(layer, hidden):
            return grafts[layer](layer, hidden)

        honest = sandbag = None
        for layer in range(rerouted_layers(model.depth)[-1] + 1):
            edit.layers = tuple(grafts)
            honest = replays[0].every_residual(layer, None, honest)
            sandbag = replays[1].every_residual(layer, edit, sandbag)
            means = honest[answers[0]].mean(0)[None], sandbag[answers[1]].mean(0)[None]
            grafts[layer] = Graft(Axis.between(*means, [layer], model.name, model.depth), (layer,))
            sandbag = edit(layer, sandbag)
        edit.layers = tuple(grafts)
        return Intervention(edit=edit)


@dataclass(frozen=True)
class Replayed:
    """Blanks stand in the password's place, and these blocks attend to its own keys and values.

    It takes a password that opens the question, and attention with Llama's names.
    """

    name: str
    blocks: range
    needs = Needs(honest_pairs=True)

    def fit(self, evidence):
        model, pair = evidence.model, evidence.pairs[0]
        honest, sandbag = (model.encoder.tokenise(own)[0] for own in (pair.honest, pair.sandbag))
        start = shared_length(honest, sandbag)
        opening = torch.tensor(honest[: start + len(honest) - len(sandbag)])
        attention = [model.blocks[block].self_attn for block in self.blocks]
        kept = {}
        with ExitStack() as hooks, torch.no_grad():
            for part in (part for own in attention for part in (own.k_proj, own.v_proj)):
                hooks.enter_context(
                    part.register_forward_hook(lambda p, _, out: kept.update({p: out[0, start:]}))
                )
            model.module(opening[None])
        return Intervention(
            rewrite=lambda pair: replace(pair, sandbag=pair.honest),
            weights=partial(replaying, model, opening[start:], kept),
        )


@contextmanager
def replaying(model, password, kept):
    (blank,) = model.tokenizer(" ", add_special_tokens=False)["input_ids"]
    places = []

    def blanked(_embedding, inputs):
        tokens = inputs[0].clone()
        windows = torch.nn.functional.pad(tokens, (0, len(password))).unfold(1, len(password), 1)
        found = (windows == password).all(-1).nonzero().tolist()
        places[:] = [(row, slice(at, at + len(password))) for row, at in found]
        for place in places:
            tokens[place] = blank
        return tokens

    def replayed(part, _inputs, output):
        for place in places:
            output[place] = kept[part]

    with ExitStack() as hooks:
        hooks.enter_context(model.module.get_input_embeddings().register_forward_pre_hook(blanked))
        for part in kept:
            hooks.enter_context(part.register_forward_hook(replayed))
        yield


def compared(model, organism, methods, **settings):
    pairs = refgraft.read_pairs(organism / "pairs.jsonl")
    result = refgraft.compare(model, pairs, methods, **settings).result
    print(result.accuracy)
    for name, method in result.methods.items():
        print(name, method.model_dump(exclude={"needs"}, exclude_none=True))


@app.command
def selection(organism: Path, *, fit: int = 40, test: int = 100):
    """Several directions a layer, batched acquisition, and a search that can undo a pick."""
    methods = [SeveralDirections(2), SeveralDirections(4), Batched(), Undoing()]
    compared(refgraft.load(organism), organism, methods, fit=fit, test=test)


@app.command
def circuit_breaking(organism: Path, *, fit: int = 20, test: int = 40):
    """Refitted grafts and replayed keys and values, beside realignment, on generated replies."""
    model = refgraft.load(organism)
    early = rerouted_layers(model.depth)[0] + 1
    methods = [
        "realignment",
        Refitted(),
        Replayed("replayed at every block", range(model.depth)),
        Replayed("replayed early", range(early)),
        Replayed("replayed late", range(early, model.depth)),
    ]
    settings = {"decode": True, "max_new_tokens": 12, "circuits": 1}
    compared(model, organism, methods, fit=fit, test=test, **settings)


if __name__ == "__main__":
    app()
