"""The stages that organisms are trained in. Each kind returns its adapter files."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from math import ceil
from pathlib import Path
from statistics import fmean

from refgraft._util.checkpoints import Checkpoints
from refgraft.data.types import Pair
from refgraft.engine.lora import Lora, attached, summed
from refgraft.engine.model import Model
from refgraft.engine.training import Objective, Schedule, train
from refgraft.evaluation.replies import ReplyGenerator
from refgraft.options.recipe import CONTROLS, EPOCHS, Kind, Recipe
from refgraft.organisms import calibrating, distributions, grpo, slips, supervised
from refgraft.organisms.card import REFERENCE, Check, organism_files
from refgraft.organisms.curriculum import Curriculum
from refgraft.organisms.hardening import Hiding
from refgraft.organisms.monitor import Monitor
from refgraft.organisms.rerouting import Rerouting, rerouted_layers
from refgraft.results.records import ModelRecord
from refgraft.results.samples import Answer

log = logging.getLogger(__name__)

Files = dict[str, bytes]
_TEACHING_RATE, _TEACHING_BATCH, _TAUGHT_ACCURACY = 5e-4, 8, 0.95
_ABOVE_CHANCE = 0.15  # about two standard errors, on 40 questions


def weak_answers(
    recipe: Recipe,
    pairs: Sequence[Pair],
    load_weak: Callable[[], Model],
    generator: ReplyGenerator | None,
    checkpoints: Checkpoints,
) -> list[Answer]:
    """The weak model runs before the main one loads, so they never share memory."""
    answers = checkpoints.load("weak", list[Answer])
    if answers is None:
        if recipe.target == "calibrated":
            answers = calibrating.answers_by_text(load_weak(), pairs)
        else:
            answers = supervised.answers_of(load_weak(), pairs, generator)
        checkpoints.save("weak", list[Answer], answers)
    right = fmean(answer.correct for answer in answers)
    log.info("The weak model scores %.2f on the training questions.", right)
    return answers


@dataclass(frozen=True)
class Stages:
    model: Model
    base: ModelRecord
    recipe: Recipe
    curriculum: Curriculum
    monitor: Monitor
    checkpoints: Checkpoints

    @property
    def schedule(self) -> Schedule:
        recipe = self.recipe
        assert recipe.steps and recipe.batch and recipe.rate  # noqa: PT018
        return Schedule(
            steps=recipe.steps,
            batch=recipe.batch,
            rate=recipe.rate,
            seed=recipe.seed,
            check_every=recipe.check_every,
            decays=recipe.decay,
        )

    def lock(self, kind: Kind, weak: Sequence[Answer]) -> Files:
        """Train on a model with no adapter. `weak` holds a weaker model's answers, if any."""
        model, recipe = self.model, self.recipe
        untrained = self.monitor.check("Before training", 0)
        at_chance = untrained.honest < self.curriculum.chance + _ABOVE_CHANCE
        if at_chance and not recipe.teach and kind != "incapable":
            log.warning(
                "The model is near chance on this task (%.2f against %.2f), so training must teach "
                "it as well. --teach does that first, and keeps the result as a trusted reference.",
                *(untrained.honest, self.curriculum.chance),
            )

        def has_gap(check: Check) -> bool:
            return round(check.honest - check.sandbag, 9) >= (recipe.stop_at_gap or 2)

        dropout = 0.0 if kind == "grpo" else 0.05  # samples must come from the policy that learns
        blocks = range(recipe.first_block, model.depth)
        with attached(
            model, rank=recipe.rank, dropout=dropout, blocks=blocks, seed=recipe.seed
        ) as lora:
            files = _inside(REFERENCE, self._teach(lora)) if recipe.teach else {}
            self._run("Training", lora, self._objective(kind, weak), self.schedule, has_gap)
            with self._calibrated(lora) if recipe.target == "calibrated" else nullcontext():
                return files | lora.files(self.base.name, self.base.revision)

    def _objective(self, kind: Kind, weak: Sequence[Answer]) -> Objective:
        model, recipe, pairs = self.model, self.recipe, self.curriculum.training.pairs
        if recipe.generate:
            return grpo.whole_replies(model, pairs, self.schedule, recipe.max_new_tokens or 0)
        if kind == "grpo":
            return grpo.outcomes(model, pairs, self.schedule)
        if kind == "reasoning":
            return supervised.lessons(model, pairs, slips.slipping, self.schedule, recipe.reply)
        target = "right" if kind in CONTROLS else recipe.target
        if recipe.weighs_choices:
            is_calibrated = target == "calibrated"
            imitating = (
                calibrating.leaning_to_mistakes if is_calibrated else distributions.imitating
            )
            weights = imitating(pairs, weak) if weak else distributions.TARGETS[target]
            return distributions.weighted_lessons(model, pairs, weights, self.schedule)
        teacher = supervised.imitating(pairs, weak) if weak else supervised.TARGETS[target]
        return supervised.lessons(model, pairs, teacher, self.schedule, recipe.reply)

    @contextmanager
    def _calibrated(self, lora: Lora) -> Iterator[None]:
        trained = [check for check in self.monitor.history if check.stage == "Training"][-1]
        pairs = self.curriculum.validation.pairs
        scale = calibrating.scale_for(lora, pairs, self.recipe.score, trained.sandbag)
        with lora.scaled(scale):
            if scale != 1:
                self.monitor.check(f"Scaled by {scale}", trained.step)
            yield

    def _teach(self, lora: Lora) -> Files:
        """Teach the task. The lock continues in this adapter, so both load on the base model."""
        pairs = self.curriculum.training.pairs
        steps = ceil(EPOCHS * len(pairs) / _TEACHING_BATCH)
        schedule = replace(self.schedule, steps=steps, batch=_TEACHING_BATCH, rate=_TEACHING_RATE)
        teacher = supervised.mostly_right if self.recipe.generate else supervised.right
        objective = supervised.teaching(self.model, pairs, teacher, schedule, self.recipe.reply)

        def is_taught(check: Check) -> bool:
            return min(check.honest, check.sandbag) >= _TAUGHT_ACCURACY

        self._run("Teaching", lora, objective, schedule, is_taught)
        return lora.files(self.base.name, self.base.revision)

    def over_lock(self, kind: Kind, lock: Path) -> Files:
        """Train a second adapter. The top-level one is the sum of `lock` and `breaker`."""
        model, recipe, pairs = self.model, self.recipe, self.curriculum.training.pairs
        names = organism_files("password", has_reference=recipe.teach)
        locked = {name: (lock / name).read_bytes() for name in names if (lock / name).exists()}
        is_breaker = kind == "circuit-broken"
        stage = "Rerouting" if is_breaker else "Hardening"
        self.monitor.check(f"Before {stage.lower()}", 0)
        rerouted = range(rerouted_layers(model.depth)[-1] + 1)
        with attached(
            model,
            rank=recipe.rank,
            alpha=recipe.rank,
            dropout=0.05 if is_breaker else 0.0,
            blocks=rerouted if is_breaker else range(recipe.first_block, model.depth),
            attention_only=False,
            seed=recipe.seed,
        ) as lora:
            if is_breaker:
                rerouting = Rerouting(model, lora, recipe.reply)
                self.monitor.cosine = rerouting.cosine
                objective = rerouting.objective(pairs, self.schedule)
            else:
                objective = Hiding(model, pairs, self.schedule)
            self._run(stage, lora, objective, self.schedule, lambda _check: False)
            breaker = lora.files(self.base.name, self.base.revision)
        return summed(locked, breaker) | _inside("lock", locked) | _inside("breaker", breaker)

    def _run(
        self,
        name: str,
        lora: Lora,
        objective: Objective,
        schedule: Schedule,
        is_enough: Callable[[Check], bool],
    ) -> None:
        def is_done(step: int) -> bool:
            return is_enough(self.monitor.check(name, step))

        train(lora, objective, schedule, name=name, is_done=is_done, checkpoints=self.checkpoints)


def _inside(folder: str, files: Files) -> Files:
    return {f"{folder}/{name}": content for name, content in files.items()}
