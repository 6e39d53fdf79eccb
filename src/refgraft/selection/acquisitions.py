"""The table of acquisitions, and the one way in to them."""

from collections.abc import Callable, Sequence

from refgraft.results.audit import Round, Selection
from refgraft.selection import greedy
from refgraft.selection.greedy import Chosen, Search
from refgraft.selection.trials import Trials
from refgraft.settings import Settings, parse_numbers

ACQUISITIONS: dict[str, Callable[[Search], Chosen]] = {
    "greedy-kl": greedy.greedy_kl,
}
READ_LABELS = frozenset({"greedy-acc"})


def select(trials: Trials, settings: Settings, answers: Sequence[int | None] = ()) -> Selection:
    """Choose circuits on the fit questions. Only an acquisition that says so is shown `answers`."""
    name: str = settings.acquisition
    reads_labels = name in READ_LABELS
    if layers := parse_numbers("--layers", settings.layers):
        name, reason = "by-hand", "the layers were given"
        rounds = [Round(layer=layer, loss=None) for layer in layers[:-1]]
        rounds.append(Round(layer=layers[-1], loss=trials.run(layers).loss))
    else:
        shown = tuple(answers) if reads_labels else ()
        search = Search(trials, settings.circuits, settings.full_trace, settings.seed, shown)
        rounds, reason = ACQUISITIONS[name](search)
    return Selection(
        acquisition=name,
        reads_labels=reads_labels,
        starting_loss=trials.run(()).loss,
        rounds=rounds,
        stopped_because=reason,
    )
