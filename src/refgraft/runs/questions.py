"""A request's questions. Reading them imports no torch, so a bad file is refused at once."""

from dataclasses import replace

from refgraft.data.sampling import Draw
from refgraft.data.splits import split_pairs
from refgraft.data.types import Pair
from refgraft.logs.finding import logs_named
from refgraft.options.inputs import Inputs
from refgraft.options.references import References
from refgraft.options.settings import DEFAULT_FIT, DEFAULT_TEST, Settings
from refgraft.organisms.card import filled_in, questions_seen_by
from refgraft.runs.request import Request
from refgraft.sources import load_labels, load_pairs, rewords, without_trained


def pairs_of(
    request: Request, seed: int, *, needs_honest: bool, draw: Draw | None = None
) -> list[Pair]:
    """The pairs that were given or named, less those that an organism was trained on."""
    folders = request.model_folders
    trained_on = questions_seen_by(folders)
    if request.pairs is not None:
        return without_trained("The pairs", request.pairs, trained_on)
    inputs = _filled_in(folders, request[Inputs])
    return load_pairs(inputs, seed=seed, exclude=trained_on, needs_honest=needs_honest, draw=draw)


def with_pairs(request: Request, *, every_row: bool = False) -> Request:
    """For a workflow that fits a graft: the request with its pairs, or a large file's sample."""
    settings, references = request[Settings], request[References]
    if request[Inputs].fit_task:  # it marks whole sets, of which we take only the usual numbers
        counts = {"fit": settings.fit or DEFAULT_FIT, "test": settings.test or DEFAULT_TEST}
        request = request.changing(Settings, **counts)
        settings = request[Settings]
    # The transfer study draws from each task of a pairs file in turn, however many there are.
    every_row |= request.workflow == "transfer" and not request[Inputs].task
    draw = None if every_row else Draw(settings.fit, settings.test, settings.seed)
    pairs = pairs_of(request, settings.seed, needs_honest=not references.given, draw=draw)
    if references.blind:
        pairs = [replace(pair, honest=None) for pair in pairs]
    return replace(request, pairs=pairs)


def dry_run_pairs(request: Request) -> list[Pair]:
    """Every pair; or with `--fit` or `--test`, those that the usual split takes."""
    if request.seeds:
        request = request.changing(Settings, seed=request.seeds[0])
    is_capped = request[Settings].fit or request[Settings].test
    splits_later = request.workflow == "transfer" or request[References].reference_labels
    request = with_pairs(request, every_row=not is_capped)
    pairs, settings = list(request.pairs or ()), request[Settings]
    if splits_later or not is_capped:
        return pairs
    fit, test = split_pairs(pairs, fit=settings.fit, test=settings.test, seed=settings.seed)
    return fit + test


def asked_like_the_pairs(request: Request, source: str) -> list[Pair]:
    """Another source's questions, under the same conditions as the request's own."""
    inputs = request[Inputs]
    # A program gives no flags for the conditions, but `make_pairs` notes them in each pair.
    conditions = request.pairs[0].conditions if request.pairs and not inputs.task else None
    inputs = _filled_in(request.model_folders, replace(inputs, pairs=None, task=(source,)))
    settings = request[Settings]
    draw = Draw(settings.fit or DEFAULT_FIT, settings.test or DEFAULT_TEST, settings.seed)
    return load_labels(source, inputs, draw, conditions)


def _filled_in(folders: list[str], inputs: Inputs) -> Inputs:
    """Add an organism's flags, except a `score_by` that would cause a log to be reworded."""
    filled = filled_in(folders, inputs)
    if rewords(filled) and not rewords(inputs) and any(map(logs_named, inputs.task)):
        return replace(filled, score_by=None)
    return filled
