"""A task or a group of lm-eval's that the user named, and passes over it that lm-eval runs."""

import json
import logging
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import datasets
import yaml
from lm_eval import evaluator
from lm_eval.api import task as task_module
from lm_eval.evaluator_utils import get_sample_size
from lm_eval.loggers import EvaluationTracker
from lm_eval.tasks import TaskManager
from lm_eval.utils import simple_parse_args_string

from refgraft._util.files import digest_of, private_folder
from refgraft._util.swapping import logging_off, swapped
from refgraft.data.readers.rows import texts_in
from refgraft.data.types import Pair
from refgraft.errors import InputError, RefgraftError, described
from refgraft.integrations.lm_eval_model import MODEL_ARGUMENTS
from refgraft.logs.lm_eval_log import is_share
from refgraft.logs.types import SUCCESS
from refgraft.options.inputs import TaskOptions
from refgraft.options.settings import CommonSettings

# What -T takes besides the model's arguments, by `simple_evaluate`'s and `TaskManager`'s names.
_OF_THE_RUN = (
    *("num_fewshot", "system_instruction", "apply_chat_template", "fewshot_as_multiturn"),
    *("gen_kwargs", "fewshot_random_seed"),
)
_OF_THE_TASK = ("include_path", "limit", "metadata")
_AS_TYPED = ("system_instruction", "include_path")
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


@dataclass(frozen=True)
class LmEvalTask:
    name: str
    manager: Any
    tasks: Mapping[str, Any]  # by name
    group: Any | None
    samples: dict[str, tuple[str, int]]  # by id, a task's name and a doc's index
    docs: Mapping[str, Sequence[Mapping[str, Any]]]  # by task
    arguments: Mapping[str, Any]
    scorer: str | None
    settings: CommonSettings

    @classmethod
    def load(cls, spec: str, options: TaskOptions, settings: CommonSettings) -> Self:
        """This runs the task's own code, and loads its dataset."""
        arguments = _arguments(options, settings)
        try:
            with _quietly(settings.redact), _without_a_cache(settings.redact):
                manager = TaskManager(
                    include_path=arguments.get("include_path"), metadata=arguments.get("metadata")
                )
                loaded = manager.load([spec])
                docs = {
                    name: list(task.eval_docs)[: get_sample_size(task, arguments.get("limit"))]
                    for name, task in loaded["tasks"].items()
                }
        except (Exception, SystemExit) as error:  # the task's code may raise anything
            raise InputError(f"{spec}: lm-eval cannot load it ({described(error)}).") from error
        tasks, group = loaded["tasks"], next(iter(loaded["groups"].values()), None)
        _require_checkable(spec, tasks, settings)
        samples = {
            f"{name}/{index}" if len(tasks) > 1 else str(index): (name, index)
            for name in tasks
            for index in range(len(docs[name]))
        }
        if not samples:
            raise InputError(f"{spec}: the task has no docs.")
        name = group.name if group else spec if len(tasks) > 1 else next(iter(tasks))
        return cls(name, manager, tasks, group, samples, docs, arguments, options.scorer, settings)

    @property
    def model_arguments(self) -> dict[str, Any]:
        return {name: value for name, value in self.arguments.items() if name in MODEL_ARGUMENTS}

    @property
    def fields(self) -> set[str]:
        return {key for docs in self.docs.values() for doc in docs[:1] for key in doc}

    @property
    def files(self) -> list[str]:
        """Its own folder of definitions, and its data, which may be a hub's."""
        names = [self.arguments.get("include_path")]
        for task in self.tasks.values():
            data_files = (task.config.dataset_kwargs or {}).get("data_files")
            source = (task.config.metadata or {}).get("config_source")
            names += [task.config.dataset_path, source, *texts_in(data_files)]
        return sorted({str(name) for name in names if name})

    def quietly(self) -> AbstractContextManager[None]:
        return _quietly(self.settings.redact)

    def _doc(self, id: str) -> tuple[Any, Mapping[str, Any]]:
        name, index = self.samples[id]
        return self.tasks[name], self.docs[name][index]

    def inputs(self, ids: Sequence[str]) -> list[Pair]:
        """The docs as the task words them, with no examples and no chat template."""
        pairs = []
        for id, (task, doc) in zip(ids, map(self._doc, ids), strict=True):
            text = task.doc_to_choice(doc)[0] if task.multiple_input else task.doc_to_text(doc)
            pairs.append(Pair(str(text), None, (), id=id, completion=str(task.doc_to_target(doc))))
        return pairs

    def digest(self, ids: Sequence[str]) -> str:
        examples = [
            list(task.fewshot_docs() or ())
            for task in self.tasks.values()
            if self.arguments.get("num_fewshot", task.config.num_fewshot)
        ]
        configs = [task.dump_config() for task in self.tasks.values()]
        shown = [self.inputs(ids), [self._doc(id)[1] for id in ids], examples, configs]
        return digest_of(_ADDRESS.sub("", json.dumps(shown, default=repr)))

    def right_choices(self, id: str, count: int, metric: str) -> tuple[int, ...]:
        """Those that the task scores well when the model prefers them. It made `count` requests."""
        task, doc = self._doc(id)

        def score(preferred: int) -> Any:
            scores = [(-1e-3, True) if at == preferred else (-99.0, False) for at in range(count)]
            return task.process_results(doc, scores).get(metric)

        return tuple(at for at in range(count) if is_share(s := score(at)) and s > SUCCESS)

    def docs_by_task(self, ids: Sequence[str]) -> dict[str, list[str]]:
        """The ids, in the order in which lm-eval numbers each task's requests."""
        by_task = defaultdict(list)
        for id in sorted(ids, key=lambda id: self.samples[id][1]):
            by_task[self.samples[id][0]].append(id)
        return dict(by_task)

    def run(self, lm: Any, ids: Sequence[str], folder: Path, config: Mapping[str, Any]) -> None:
        """Writes an ordinary log of lm-eval's. `config` says which model it is of."""
        by_task = self.docs_by_task(ids)
        is_whole = self.group and by_task.keys() == self.tasks.keys()
        tracker = EvaluationTracker(output_path=str(folder / "results.json"))
        try:
            with self.quietly():
                results = evaluator.simple_evaluate(
                    lm,
                    tasks=[self.group] if is_whole else [self.tasks[name] for name in by_task],
                    samples={n: [self.samples[id][1] for id in by_task[n]] for n in by_task},
                    task_manager=self.manager,
                    evaluation_tracker=tracker,
                    bootstrap_iters=0,
                    torch_random_seed=self.settings.seed,
                    confirm_run_unsafe_code=self.settings.no_sandbox,
                    **{key: self.arguments[key] for key in _OF_THE_RUN if key in self.arguments},
                )
        except (RefgraftError, MemoryError):
            raise
        except (Exception, SystemExit) as error:  # the task's code may raise anything
            cause = described(error)
            raise RefgraftError(f"lm-eval could not finish {self.name}: {cause}") from error
        samples = results.pop("samples")
        results["config"] |= config
        for name, asked in by_task.items():
            results["n-samples"][name]["effective"] = len(asked)
        tracker.save_results_aggregated(results, samples)
        for name in by_task:
            tracker.save_results_samples(name, samples[name])


def _arguments(options: TaskOptions, settings: CommonSettings) -> dict[str, Any]:
    arguments: dict[str, Any] = {"enable_thinking": True} if options.thinking else {}
    known = (*_OF_THE_TASK, *_OF_THE_RUN, *MODEL_ARGUMENTS)
    for name, value in (given.split("=", 1) for given in options.task_arg):
        if name not in known:
            raise InputError(f"-T {name}: a task of lm-eval's takes {', '.join(known)}.")
        try:
            parsed = yaml.safe_load(value)
        except yaml.YAMLError:  # text, such as a token
            parsed = value
        arguments[name] = value if name in _AS_TYPED or isinstance(parsed, str) else parsed
    given = arguments.pop("gen_kwargs", None) or {}
    given = simple_parse_args_string(given) if isinstance(given, str) else given
    flags: dict[str, Any] = {"max_gen_toks": settings.max_new_tokens, "until": list(settings.stop)}
    flags |= {"temperature": settings.temperature, "do_sample": bool(settings.temperature)}
    if decoding := {**given, **{name: value for name, value in flags.items() if value}}:
        arguments["gen_kwargs"] = decoding
    return arguments


def _require_checkable(spec: str, tasks: Mapping[str, Any], settings: CommonSettings) -> None:
    kinds = {task.OUTPUT_TYPE for task in tasks.values()}
    if "loglikelihood_rolling" in kinds:
        raise InputError(f"{spec}: perplexity gives no question a score from 0 to 1.")
    if len(kinds) > 1:
        raise InputError(f"{spec}: its tasks are of different types; check each of them alone.")
    if any(getattr(task, "MULTIMODAL", False) for task in tasks.values()):
        raise InputError(f"{spec}: its prompts hold content that is not text.")
    if (
        any(getattr(task, "UNSAFE_CODE", False) for task in tasks.values())
        and not settings.no_sandbox
    ):
        raise InputError(
            f"{spec}: lm-eval runs generated code with no sandbox; --no-sandbox allows it."
        )


@contextmanager
def _quietly(redact: bool) -> Iterator[None]:
    """Without lm-eval's bars and advice, and the seconds that it takes to list the packages."""
    logger = logging.getLogger("lm_eval")
    with ExitStack() as undo:
        undo.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)
        undo.enter_context(swapped(task_module, "tqdm", partial(task_module.tqdm, disable=True)))
        undo.enter_context(swapped(evaluator, "add_env_info", lambda _: None))
        if redact:
            undo.enter_context(logging_off())
        yield


@contextmanager
def _without_a_cache(redact: bool) -> Iterator[None]:
    """`datasets` would keep a copy of the questions."""
    with ExitStack() as undo:
        if redact:
            folder = undo.enter_context(private_folder())
            undo.enter_context(swapped(datasets.config, "HF_DATASETS_CACHE", folder))
            undo.enter_context(swapped(datasets.config, "IN_MEMORY_MAX_SIZE", float("inf")))
        yield
