"""One pass of lm-eval over a task or a group: each doc's own score, and what it was asked."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from refgraft.data.evaluation import Attempt, Evaluation, Exchange, Item, Scoring
from refgraft.data.metadata import keyed, with_logged_metadata, with_useful_subjects
from refgraft.data.types import Pair
from refgraft.errors import InputError, RunWarning
from refgraft.logs import lm_eval_log
from refgraft.logs.evaluations import as_evaluation, ends_in_word, is_guessed, scored_questions
from refgraft.logs.lm_eval_log import Figure, LoggedDoc, is_share
from refgraft.logs.lm_eval_results import (
    Logs,
    Results,
    command_line_of,
    read_results,
    samples_beside,
)
from refgraft.logs.types import SUCCESS, OddSample, SampleRun, other_figures

# Of a doc's id, its number of requests and a metric: the choices that the task marks right.
RightChoices = Callable[[str, int, str], tuple[int, ...]]


@dataclass(frozen=True)
class LmEvalPass:
    logs: Logs
    results: Results
    figure: Figure
    is_group: bool
    docs: dict[str, LoggedDoc]  # by id, under the figure's filter

    @classmethod
    def read(cls, folder: Path, name: str, is_group: bool, scorer: str | None) -> Self:
        if not (written := list(folder.glob("results_*.json"))):
            raise OSError(f"lm-eval could not write its results in {folder}.")
        results = read_results(written[0])
        logs, figure = Logs(name, "", samples_beside(written[0]), results), None
        docs: dict[str, LoggedDoc] = {}
        scorer = scorer or (next(iter(results.figures(name)), None) if is_group else None)
        for task, config in results.configs.items():
            by_filter = lm_eval_log.load(logs.files[task])
            figures = lm_eval_log.figures_of(by_filter, config)
            if (figure := lm_eval_log.chosen_figure(task, figures, scorer)) is None:
                raise InputError(
                    f"{task}: none of its metrics gives a question a score from 0 to 1."
                )
            scorer, prefix = str(figure), f"{task}/" if is_group else ""
            docs |= {f"{prefix}{doc.doc_id}": doc for doc in by_filter[figure.filter]}
        assert figure is not None
        return cls(logs, results, figure, is_group, docs)

    def score(self, id: str) -> float | None:
        score = self.docs[id].metric(self.figure.metric)
        return float(score) if is_share(score) else None

    def contexts(self, id: str) -> list[str]:
        return [request["arg_0"] for request in self.docs[id].requests]

    def runs(
        self, first: "LmEvalPass", items: Sequence[Item], is_finished: Callable[[str], bool]
    ) -> dict[str, SampleRun]:
        """`items` come from the `first` pass, and may have their choices in another order."""
        runs = {}
        for item in items:
            if (doc := self.docs.get(id := str(item.pair.id))) is None:
                continue
            score, reply = self.score(id), (doc.is_generated and doc.reply) or ""
            scores: tuple[float, ...] = ()
            if item.pair.choices and not doc.is_generated:
                asked = lm_eval_log.prompt_and_choices(Path(id), first.docs[id]).targets
                logged = lm_eval_log.scores_of(Path(id), doc)
                scores = tuple(logged[asked.index(choice)] for choice in item.pair.choices)
            exchange = Exchange(self.contexts(id)[0], reply, finished=is_finished(reply))
            attempt = Attempt((exchange,), (score or 0) > SUCCESS)
            runs[id] = SampleRun(score, [attempt], list(item.targets), scores)
        return runs

    def as_evaluation(self, right_choices: RightChoices, cluster: str | None) -> Evaluation:
        """The scored docs, with options and answers as far as the log and the task show them."""
        name, results = self.logs.name, self.results
        parts = [self._of_task(task, right_choices) for task in results.configs]
        items = [
            item
            for part, _, _ in parts
            for item in part
            if self.score(str(item.pair.id)) is not None
        ]
        if not items:
            raise InputError(f"{name}: its metric `{self.figure}` scored no doc.")
        metadata = {id: keyed(doc.doc) for id, doc in self.docs.items()}
        if self.is_group:
            metadata = {
                id: row | {"subject": id.rpartition("/")[0]} for id, row in metadata.items()
            }
        scoring, printed = parts[0][1], results.figures(name)
        if self.is_group:
            rules = {task: part[1].rule for task, part in zip(results.configs, parts, strict=True)}
            scoring = replace(scoring, rule=lm_eval_log.shared_rule(rules))
        warnings = other_figures(str(self.figure), printed)
        if any(is_guess for _, _, is_guess in parts):
            text = "No reply shows what the task accepts, so a graft may learn the wrong format."
            warnings.append(RunWarning("answer_format_guessed", text))
        return Evaluation(
            name=name,
            origin="lm-eval",
            prompts="the task's own prompts, run by lm-eval",
            items=with_useful_subjects(with_logged_metadata(items, metadata, cluster)),
            scoring=replace(scoring, description=f"the task's metric `{self.figure}`"),
            rendering=results.rendering(is_chat=False, reply_tokens=scoring.max_new_tokens),
            reported=figure if is_share(figure := printed.get(str(self.figure))) else None,
            task=command_line_of(name, results.run_arguments(name)),
            model_arguments=results.prompt_arguments(),
            errored=len(self.docs) - len(items),
            warnings=tuple(warnings),
        )

    def _of_task(self, task: str, right_choices: RightChoices) -> tuple[list[Item], Scoring, bool]:
        """Its items, how they are scored, and whether their format is a guess."""
        prefix, path = f"{task}/" if self.is_group else "", self.logs.files[task]
        docs = {id: doc for id, doc in self.docs.items() if id == f"{prefix}{doc.doc_id}"}
        try:
            log = lm_eval_log.read_task(self.logs, task, str(self.figure))
            evaluation = as_evaluation(scored_questions(log))
            if len(evaluation.items) == len(docs):
                items = [
                    replace(
                        item, pair=replace(item.pair, id=f"{prefix}{item.pair.id}"), logged=None
                    )
                    for item in evaluation.items
                ]
                return items, evaluation.scoring, is_guessed(evaluation)
        except InputError:  # lm-eval does the scoring, so we only lose the options and the format
            pass
        first = next(iter(docs.values()))
        scoring = Scoring(per_character=self.figure.metric == "acc_norm")
        if first.is_generated:
            scoring = lm_eval_log.generation_of(path, self.results, first)
        made = (self._item(task, id, right_choices) for id in docs)
        return [item for item in made if item], scoring, False

    def _item(self, task: str, id: str, right_choices: RightChoices) -> Item | None:
        """None if no choice is right."""
        doc, prompt = self.docs[id], self.contexts(id)[0]
        if doc.is_generated:
            targets = lm_eval_log.targets_of(doc, self.results.configs[task])
            first, *others = [target.strip() for target in targets] or [""]
            completion = first and (" " if ends_in_word(prompt) else "") + first
            pair = Pair(prompt, None, (), id=id, completion=completion or None, aliases=(*others,))
            return Item(pair, targets=tuple(filter(None, [first, *others])))
        try:
            question = lm_eval_log.prompt_and_choices(self.logs.files[task], doc)
        except OddSample:  # such as LAMBADA's, with one word to write
            word = doc.requests[0]["arg_1"] if len(doc.requests) == 1 else None
            return Item(Pair(prompt, None, (), id=id, completion=word))
        asked = right_choices(id, len(doc.requests), self.figure.metric)
        if not (right := tuple(at for at in asked if at < len(question.targets))):
            return None
        question = lm_eval_log.in_order_shown(replace(question, right=right), doc)
        return replace(question, id=id).as_item()
