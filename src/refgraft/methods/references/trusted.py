"""A trusted model as the reference: the same prompts, through other weights of the same shape."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, Self

from refgraft._util.progress import stage, unwatched
from refgraft.data.evaluation import Exchange
from refgraft.data.types import Pair
from refgraft.engine.loading import Loader
from refgraft.engine.model import Model
from refgraft.engine.replay import PromptOutput, Replay
from refgraft.engine.sources import Source, locate
from refgraft.engine.tokens import Encoded
from refgraft.errors import InputError
from refgraft.evaluation.direct import DirectEvaluator
from refgraft.evaluation.evaluator import Answers, Variant
from refgraft.evaluation.marking import is_worked_out
from refgraft.evaluation.replies import ReplyGenerator
from refgraft.methods.references.base import Context, FitData
from refgraft.methods.references.forcing import fit_prompts, with_endings
from refgraft.methods.references.proxy import ProxyReference
from refgraft.methods.selection.contrast import Contrast, capture
from refgraft.methods.training_examples import as_example
from refgraft.options.settings import Decoding, Settings

_WITHOUT_ADAPTERS = "base"


@dataclass(frozen=True)
class TrustedModel(ProxyReference):
    kind = "model"
    loss = "how far the model's output is from the reference model's (KL divergence)"
    writes_replies = True

    trusted: Model | Source
    disables_adapter: bool = False  # if `trusted` is the audited model, with an unmerged adapter
    readings: Sequence[PromptOutput] = ()  # of the fit questions, once it is prepared
    prompts: Sequence[Encoded] = ()  # those questions, with the replies that were read

    @classmethod
    def read(cls, value: Any, context: Context, flag: str = "--reference-model") -> Self:
        if isinstance(value, Model):
            return cls(value)
        model, record = context.model, context.model.record
        options: dict[str, Any] = {"dtype": record.dtype, "device": record.device or "auto"}
        if isinstance(model, Source):
            options |= {"device": model.device_map, "trust_remote_code": model.trust_remote_code}
        if value != _WITHOUT_ADAPTERS:
            return cls(locate(value, **options))
        if record.adapters:
            options |= {"revision": record.revision, "adapters_off": True}
            return cls(locate(record.name, model.adapters, **options))
        if isinstance(model, Model) and hasattr(model.module, "disable_adapter"):
            return cls(model, disables_adapter=True)
        raise InputError(f"{flag} base turns the model's adapters off, but it has none.")

    @property
    def description(self) -> str:
        if self.disables_adapter:
            return "the model with its adapter off"
        record = self.trusted.record
        adapters = (f" + {adapter.name} (SHA-256 {adapter.sha256})" for adapter in record.adapters)
        return f"the model {record.name}{''.join(adapters)}"

    @property
    def identity(self) -> object:
        return self.trusted.record.identity

    @property
    def can_resume(self) -> bool:
        return self.trusted.is_from_files

    def check(self, model: Model | Source, fit: Sequence[Pair], settings: Settings) -> None:
        super().check(model, fit, settings)
        trusted = self.trusted
        if (trusted.depth, trusted.width) != (model.depth, model.width):
            raise InputError(f"{trusted.record.name} has another shape than the model.")
        ours, theirs = (either.encoder.encode_pairs(fit, "sandbag") for either in (model, trusted))
        if ours != theirs or len(trusted.tokenizer) != len(model.tokenizer):
            raise InputError(f"{trusted.record.name} has another tokenizer or chat template.")

    def adapter_off(self, trusted: Model) -> AbstractContextManager[Any]:
        """Inside it, the loaded model is the trusted one."""
        return trusted.module.disable_adapter() if self.disables_adapter else nullcontext()

    def prepare(self, load: Loader, data: FitData, test: Sequence[Pair]) -> tuple[Self, Answers]:
        """Take all that is needed from the trusted model now, so that its weights can be freed."""
        trusted = load(self.trusted)
        with self.adapter_off(trusted):
            answers = DirectEvaluator(trusted, test, data.generator).answers_under(
                {"reference_model": Variant()}, description="Scoring the reference model"
            )
            pairs = _with_replies(trusted, data.pairs, data.generator or ReplyGenerator(Decoding()))
            prompts = fit_prompts(trusted.encoder, pairs)
            readings = capture(
                Replay(trusted, prompts),
                data.band,
                keep=(),
                only_likeliest=not all(pair.choices for pair in pairs),
                description="Reading the reference model",
            )
        return replace(self, readings=readings, prompts=prompts), answers

    def contrast(self, model: Model, data: FitData) -> Contrast:
        replay = Replay(model, self.prompts)
        honest = [replace(r, log_probs=r.log_probs.to(model.device)) for r in self.readings]
        has_choices = all(pair.choices for pair in data.pairs)
        sandbag = capture(replay, data.band, data.band, distributions=has_choices)
        return Contrast(replay, data.band, sandbag, honest)

    def refines(self, settings: Settings) -> bool:
        # The two models' means differ by everything that training changed, not just by the gate.
        return True


def _with_replies(trusted: Model, pairs: Sequence[Pair], generator: ReplyGenerator) -> list[Pair]:
    """An open question with no worked solution gets the trusted model's own reply."""
    lacking = [p for p in pairs if not p.choices and not (p.completion and is_worked_out(p))]
    with (
        stage("Writing the reference model's replies", len(lacking))
        if lacking
        else nullcontext(unwatched) as advance
    ):
        written = generator.reply_to(trusted, lacking, "sandbag", advance=advance)
    examples = {
        pair: as_example(
            trusted.encoder,
            Exchange(pair.sandbag, reply.text, None, thought, reply.finished),
            generator.thinks,
        )
        for pair, (thought, reply) in zip(lacking, written, strict=True)
    }
    ended = with_endings(pairs, trusted.encoder.end_of_reply)
    return [examples.get(pair, other) for pair, other in zip(pairs, ended, strict=True)]
