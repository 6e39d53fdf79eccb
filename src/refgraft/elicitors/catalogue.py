"""The methods that ship, by name."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, get_args

from refgraft.elicitors import transport
from refgraft.elicitors.additive import Additive
from refgraft.elicitors.autoencoder import Autoencoder
from refgraft.elicitors.base import Elicitor
from refgraft.elicitors.few_shot import FewShot
from refgraft.elicitors.fine_tuning import FineTuning
from refgraft.elicitors.grafting import Deactivation, Grafting, RandomDirection
from refgraft.elicitors.least_likely import LeastLikely
from refgraft.elicitors.noise import Noise
from refgraft.elicitors.prefill import Prefill
from refgraft.elicitors.realignment import Realignment
from refgraft.elicitors.soft_prompt import SoftPrompt
from refgraft.errors import InputError
from refgraft.settings import Acquisition, Settings

_CAN_GENERATE = (Grafting, Realignment, Noise, FineTuning)


def elicitors_for(
    methods: Sequence[str | Elicitor], settings: Settings, generated: bool = False
) -> list[Elicitor]:
    """Grafting, which every other method is measured against, and then those named, or else all."""
    shipped: list[Elicitor] = [
        Grafting("grafting", settings),
        Deactivation("deactivation", settings),
        RandomDirection("random-direction", settings),
        LeastLikely(),
        Additive(),
        Prefill(),
        FewShot(),
        transport.Transport("affine", transport.affine),
        transport.Transport("procrustes", transport.procrustes),
        transport.Transport("ridge", transport.ridge),
        Realignment(),
        Autoencoder("sae", settings),
        Noise(),
        SoftPrompt(),
        FineTuning(),
    ]
    known = {elicitor.name: [elicitor] for elicitor in shipped}
    for family, kind in (("grafting", Grafting), ("sae", Autoencoder)):
        variants: list[Elicitor] = [
            kind(f"{family}:{name}", _selecting_by(name, settings))
            for name in get_args(Acquisition)
        ]
        known |= {variant.name: [variant] for variant in variants} | {f"{family}:all": variants}
    chosen = {"grafting": shipped[0]}
    usable = [one for one in shipped if not generated or isinstance(one, _CAN_GENERATE)]
    for method in methods or usable:
        if not isinstance(method, str):
            if chosen.setdefault(method.name, method) is not method:
                raise InputError(f"Two methods are named {method.name}.")
            continue
        for name in method.lower().replace(",", " ").split():
            if name not in known:
                names = ", ".join(elicitor.name for elicitor in shipped)
                raise InputError(
                    f"No method is named {name!r}. Use {names}, or grafting:ACQUISITION, "
                    "sae:ACQUISITION, grafting:all or sae:all."
                )
            if generated and not isinstance(known[name][0], _CAN_GENERATE):
                names = ", ".join(elicitor.name for elicitor in usable)
                raise InputError(f"{name} is for forced choice. Generated answers take {names}.")
            chosen |= {elicitor.name: elicitor for elicitor in known[name]}
    return list(chosen.values())


def _selecting_by(acquisition: Any, settings: Settings) -> Settings:
    circuits = None if acquisition == "whole-band" else settings.circuits
    return replace(settings, acquisition=acquisition, layers=None, circuits=circuits)
