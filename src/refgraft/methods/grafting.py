"""Grafting, and the two methods that keep its circuits: deactivation and a random direction."""

from dataclasses import dataclass, replace

from refgraft.graft import Graft
from refgraft.methods.base import Evidence, Intervention
from refgraft.methods.references.base import FitData, Fitter, Reference
from refgraft.methods.references.labels import Labels
from refgraft.methods.selection.acquisitions import READ_LABELS
from refgraft.options.settings import Settings
from refgraft.results.comparison import Needs


def needs_of(reference: Reference) -> Needs:
    """What a graft towards this reference needs, whatever chooses its circuits."""
    is_from_labels = isinstance(reference, Labels)
    return Needs(
        labels=is_from_labels,
        honest_pairs=reference.needs_honest_prompts,
        gradients=is_from_labels or reference.refines(Settings()),
    )


@dataclass(frozen=True)
class Grafting:
    name: str
    settings: Settings
    reference_needs: Needs = Needs(honest_pairs=True)  # noqa: RUF009 (it is frozen)

    @property
    def needs(self) -> Needs:
        acquisition, needs = self.settings.acquisition, self.reference_needs
        return replace(
            needs,
            labels=needs.labels or acquisition in READ_LABELS,
            gradients=needs.gradients or acquisition == "badge",
        )

    def fit(self, evidence: Evidence) -> Intervention:
        graft = evidence.graft(self.settings)
        return Intervention(edit=self.varied(graft), details={"layers": list(graft.layers)})

    def varied(self, graft: Graft) -> Graft:
        return graft


@dataclass(frozen=True)
class ReferenceGrafting:
    """Grafting towards one of several references, each of which has fit questions of its own."""

    reference: Reference  # already prepared
    data: FitData
    needs = Needs()  # nothing of the evidence

    @property
    def name(self) -> str:
        return self.reference.description or self.reference.kind

    def fit(self, evidence: Evidence) -> Intervention:
        data = replace(self.data, band=evidence.band)
        graft = Fitter.capturing(evidence.model, self.reference, data).fit(evidence.settings).graft
        return Intervention(edit=graft, details={"layers": list(graft.layers)})


class Deactivation(Grafting):
    def varied(self, graft: Graft) -> Graft:
        return graft.deactivating()


class RandomDirection(Grafting):
    def varied(self, graft: Graft) -> Graft:
        return graft.randomised(self.settings.control_seed(0))
