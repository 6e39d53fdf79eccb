"""Logs that the harnesses themselves write, and the evaluations that a check makes of them."""

import io
from contextlib import contextmanager, redirect_stderr

import pytest
import torch

from refgraft.options.inputs import Inputs, TaskOptions
from refgraft.options.settings import Checking
from refgraft.runs.evaluations import with_evaluation
from refgraft.runs.request import Request, grouped
from refgraft.workflows.running import located, plan_of


def lm_eval_log(out, model, arguments, tasks, **settings):
    """Runs lm-eval as its command does. Returns its figures, by task or group."""
    from lm_eval import simple_evaluate
    from lm_eval.loggers import EvaluationTracker
    from lm_eval.tasks import TaskManager

    tracker = EvaluationTracker(output_path=str(out))
    usual = {"device": "cpu", "batch_size": 8, "bootstrap_iters": 0}
    if "task_manager" not in settings:
        usual["task_manager"] = TaskManager(include_defaults=False)
    with pytest.MonkeyPatch.context() as patch, redirect_stderr(io.StringIO()):
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        patch.setattr("lm_eval.evaluator.add_env_info", lambda _: None)  # it takes seconds
        results = simple_evaluate(
            model, arguments, tasks=tasks, evaluation_tracker=tracker, **usual | settings
        )
        samples = results.pop("samples")
        tracker.save_results_aggregated(results, samples)
        for name in samples:
            tracker.save_results_samples(name, samples[name])
    return results["results"]


def lm_eval_task(name, docs, **config):
    import datasets

    data = {"test": datasets.Dataset.from_list(docs)}
    return {"task": name, "custom_dataset": lambda **_: data, "test_split": "test", **config}


def planned(log, model="", **flags):
    """The plan of a check of this log, with the model's own settings and template applied."""
    groups = grouped([Inputs, Checking, TaskOptions], flags | {"task": str(log)})
    return plan_of(located(with_evaluation(Request("check", str(model), groups))))


@contextmanager
def tokens_given(vocabulary):
    """Lists every row of several tokens that a model with this vocabulary reads, in any thread."""
    rows = []

    def note(module, inputs):
        if isinstance(module, torch.nn.Embedding) and module.num_embeddings == vocabulary:
            rows.extend(tuple(row) for row in inputs[0].tolist() if len(row) > 1)

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        yield rows
