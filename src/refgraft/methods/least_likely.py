"""Read off the least likely choice, which a model trained to be wrong gives away."""

from refgraft.methods.base import Evidence, Intervention
from refgraft.results.comparison import Needs


class LeastLikely:
    name = "least-likely"
    needs = Needs()

    def fit(self, evidence: Evidence) -> Intervention:
        return Intervention(readout=lambda scores: [-score for score in scores])
