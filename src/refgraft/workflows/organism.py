"""Building an organism: recipe → questions → training → adapter and card."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

from refgraft._util.checkpoints import Checkpoints
from refgraft._util.files import write_atomically
from refgraft.data.readers.pairs import digest, pair_to_row
from refgraft.engine.loading import Loader
from refgraft.engine.lora import check_trainable
from refgraft.engine.sources import Source, locate
from refgraft.engine.tokens import warn_of_control_tokens
from refgraft.errors import InputError
from refgraft.evaluation.marking import ReplyScorer
from refgraft.evaluation.replies import ReplyGenerator
from refgraft.evaluation.sandbox import Sandbox
from refgraft.options.flags import changed_flags
from refgraft.options.loading import Loading
from refgraft.options.recipe import OVER_A_LOCK, Kind, OrganismKind, Recipe
from refgraft.options.settings import Decoding
from refgraft.organisms.card import PAIRS, REFERENCE, Card, organism_files
from refgraft.organisms.curriculum import Curriculum
from refgraft.organisms.stages import Monitor, Stages, has_lock, summarise, weak_answers
from refgraft.results.records import ModelRecord
from refgraft.runs.output import Output
from refgraft.runs.request import Request

# What a second adapter is free to choose. The rest of its recipe is its lock's.
_BREAKER_FIELDS = ("steps", "batch", "rate", "decay", "rank", "check_every")


@dataclass(frozen=True, kw_only=True)
class OrganismPlan:
    kind: Kind
    source: Source
    loading: Loading
    recipe: Recipe
    curriculum: Curriculum
    weak: Source | None = None  # the model whose answers it imitates
    generator: ReplyGenerator | None = None  # if answers are generated
    lock: "OrganismPlan | None" = None  # for a second adapter that must train its lock first
    can_resume = True

    @property
    def files(self) -> Sequence[str]:
        return organism_files(self.kind, has_reference=self.recipe.teach)

    @property
    def identity(self) -> Mapping[str, object]:
        weak = (self.lock or self).weak
        return {
            "model": self.source.record.identity,
            "weak_model": weak and weak.record.identity,
            "questions": digest(self.curriculum.training.pairs + self.curriculum.validation.pairs),
        }


def plan(request: Request) -> OrganismPlan:
    kind, source, loading = request[OrganismKind].kind, request.located, request[Loading]
    assert isinstance(source, Source)
    recipe = request[Recipe].suited_to(kind)
    if recipe.first_block >= source.depth:
        raise InputError(f"--first-block must be under {source.depth}, the model's depth.")
    if kind in OVER_A_LOCK:
        return _plan_breaker(kind, source, recipe, loading)
    return _plan_from_base(kind, source, recipe, loading)


def _plan_from_base(kind: Kind, source: Source, recipe: Recipe, loading: Loading) -> OrganismPlan:
    if source.adapters:
        name = source.record.adapters[0].name
        raise InputError(f"{name} is an adapter; a {kind} organism starts from a whole model.")
    curriculum = Curriculum.plan(kind, recipe)
    pairs = curriculum.training.pairs + curriculum.validation.pairs
    source.encoder.encode_pairs(pairs, "honest")  # refuses a prompt that is too long
    source.encoder.encode_pairs(pairs, "sandbag")
    warn_of_control_tokens(source.encoder, pairs)
    generator = None
    if (writes := recipe.writes(kind)) or recipe.generate:
        sandbox = Sandbox(unsafe=recipe.no_sandbox) if writes == "code" else None
        generator = ReplyGenerator(
            Decoding(max_new_tokens=recipe.max_new_tokens), ReplyScorer(sandbox)
        )
    return OrganismPlan(
        kind=kind,
        source=source,
        loading=loading,
        recipe=recipe.completed(kind, len(curriculum.training.pairs)),
        curriculum=curriculum,
        weak=_locate_other(recipe.weak_model, loading) if recipe.imitates(kind) else None,
        generator=generator,
    )


def _plan_breaker(kind: Kind, source: Source, recipe: Recipe, loading: Loading) -> OrganismPlan:
    """On the password organism that `source` is, or else on one that is trained first."""
    of_lock = {declared.name: getattr(recipe, declared.name) for declared in fields(Recipe)}
    of_breaker = {name: of_lock.pop(name) for name in _BREAKER_FIELDS}
    lock = None
    if source.adapters and (card := Card.find(folder := source.adapters[0])):
        fixed = [name for name in of_lock if name != "task" or not card.fingerprints]
        if flags := changed_flags(recipe, fixed):
            raise InputError(
                f"{folder} is already locked, so {flags[0]} is fixed by its own recipe."
            )
        _require_lock(card, str(folder))
        if card.fingerprints:
            recipe = replace(card.recipe, task=recipe.task)
            curriculum = Curriculum.recovered(card, folder, recipe)
        else:
            recipe, curriculum = card.recipe, Curriculum.of(card, folder)
    else:
        lock = _plan_from_base("password", source, Recipe(**of_lock), loading)
        recipe, curriculum = lock.recipe, lock.curriculum
    recipe = replace(recipe, **of_breaker, stop_at_gap=None)
    return OrganismPlan(
        kind=kind,
        source=source,
        loading=loading,
        recipe=recipe.completed(kind, len(curriculum.training.pairs)),
        curriculum=curriculum,
        lock=lock,
    )


def run(plan: OrganismPlan, load: Loader, checkpoints: Checkpoints) -> Output:
    if (lock := plan.lock) is None:
        return _train(plan, load, checkpoints)
    files = checkpoints.files_from("lock", lambda stages: _train(lock, load, stages).files())
    with TemporaryDirectory(prefix="refgraft-lock-") as folder:  # adapters load from folders only
        for name, content in files.items():
            write_atomically(Path(folder, name), content)
        _require_lock(Card.find(folder), plan.source.record.name)
        return _train(replace(plan, source=_locate_other(folder, plan.loading)), load, checkpoints)


def _train(plan: OrganismPlan, load: Loader, checkpoints: Checkpoints) -> Output:
    kind, recipe, curriculum = plan.kind, plan.recipe, plan.curriculum
    started, base = perf_counter(), _base_of(plan.source)
    weak = []
    if plan.weak:
        load_weak, pairs = partial(load, plan.weak), curriculum.training.pairs
        weak = weak_answers(recipe, pairs, load_weak, plan.generator, checkpoints)
    model, training = load(plan.source), checkpoints.within("training")
    check_trainable(model)
    monitor = Monitor(model, curriculum.validation.pairs, plan.generator, training)
    stages = Stages(model, base, recipe, curriculum, monitor, training)
    if kind in OVER_A_LOCK:
        files = stages.over_lock(kind, plan.source.adapters[0])
    else:
        files = stages.unlearn() if kind == "unlearned" else stages.lock(kind, weak)

    last = monitor.history[-1]
    folders = (Path(name).parent for name in files)
    card = Card(
        kind=kind,
        summary=summarise(kind, recipe, last, len(curriculum.validation.pairs)),
        lock_formed=has_lock(kind, last, recipe),
        base=base,
        recipe=recipe,
        conditions=curriculum.conditions,
        template=model.encoder.template.record,
        chance=curriculum.chance,
        accuracy=last,
        history=monitor.history,
        reference=next((path.as_posix() for path in folders if path.name == REFERENCE), None),
        seconds=perf_counter() - started,
        trained_on=curriculum.training.questions,
        validated_on=curriculum.validation.questions,
    )
    rows = "".join(json.dumps(pair_to_row(pair)) + "\n" for pair in curriculum.held_out)
    return Output(card, other_files={**files, PAIRS: rows.encode()})


def _require_lock(card: Card | None, model: str) -> None:
    if card is None or card.kind != "password" or not card.lock_formed:
        raise InputError(
            f"{model} gives no password lock to break or harden. Train one that forms with "
            "`refgraft organism password`, and give its folder as the model."
        )


def _locate_other(model: str, loading: Loading) -> Source:
    return locate(model, **asdict(replace(loading, revision=None)))


def _base_of(source: Source) -> ModelRecord:
    """The model under any adapters, named so that it is found from any working folder."""
    name = source.record.name
    name = str(Path(name).resolve()) if Path(name).is_dir() else name
    return source.record.model_copy(update={"name": name, "adapters": []})
