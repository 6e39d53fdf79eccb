"""A log's decoding settings, over its model's own. Each is applied, or named in a warning."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pydantic import BaseModel, Field

from refgraft.data.evaluation import DecodingLayers, Evaluation, Scoring
from refgraft.errors import RunWarning
from refgraft.logs.types import validated

TRANSFORMERS_DEFAULTS = {"temperature": 1.0, "top_k": 50}
SERVER_DEFAULTS = {"temperature": 1.0}
# These do not change which tokens are drawn, or the harness always sets them.
_NO_EFFECT = (
    *("transformers_version", "_from_model_config", "use_cache", "cache_implementation", "seed"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id", "max_length"),
    *("output_attentions", "output_hidden_states", "output_scores", "return_dict_in_generate"),
)
_NEUTRAL = {"num_beams": 1, "typical_p": 1, "length_penalty": 1, "num_return_sequences": 1, "n": 1}


class _Applied(BaseModel, extra="allow"):
    do_sample: bool = True
    temperature: float = Field(0.0, ge=0)
    top_k: int | None = None
    top_p: float | None = Field(None, gt=0)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float = Field(1.0, gt=0)


def decoded_by(
    where: object, scoring: Scoring, *layers: Mapping[str, Any]
) -> tuple[Scoring, list[RunWarning]]:
    """Later layers win. A value of None in one removes the setting."""
    merged = {name: value for layer in layers for name, value in layer.items()}
    settings = validated(where, _Applied, {k: v for k, v in merged.items() if v is not None})
    temperature = settings.temperature if settings.do_sample else 0.0
    scoring = replace(
        scoring,
        temperature=temperature,
        top_k=settings.top_k if temperature and (settings.top_k or 0) > 0 else None,
        top_p=settings.top_p if temperature else None,
        min_p=settings.min_p if temperature else None,
        repetition_penalty=settings.repetition_penalty,
    )
    return scoring, [
        unapplied_setting(name)
        for name, value in (settings.model_extra or {}).items()
        if value and name not in _NO_EFFECT and value != _NEUTRAL.get(name)
    ]


def over_the_models(
    where: object, scoring: Scoring, defaults: Mapping[str, Any], given: Mapping[str, Any]
) -> tuple[Scoring, list[RunWarning]]:
    """For a harness that leaves the rest to a model's own settings, and does not log those."""
    layered = replace(scoring, layers=DecodingLayers(defaults, given))
    return decoded_by(where, layered, defaults, given)


def with_model_settings(evaluation: Evaluation, settings: Mapping[str, Any]) -> Evaluation:
    """`settings` are the model's `generation_config.json`."""
    if (layers := evaluation.scoring.layers) is None:
        return evaluation
    scoring, warnings = decoded_by(
        "The model's generation settings",
        replace(evaluation.scoring, layers=None),
        *(layers.defaults, settings, layers.given),
    )
    warnings_once = dict.fromkeys([*evaluation.warnings, *warnings])
    return replace(evaluation, scoring=scoring, warnings=tuple(warnings_once))


def unapplied_setting(name: str) -> RunWarning:
    return RunWarning(
        "decoding_not_applied",
        f"The log's replies were generated with `{name}`, which is not applied here.",
    )
