"""How each sub-model cuts a step's samples.

A microbatch of the job goes through every sub-model. One whose DP size does not divide it takes
`span` microbatches at a time, as a round, and divides that evenly and in order. Its replicas so
form `span` replica sets, and microbatch m falls to set m % span.
"""

from dataclasses import dataclass
from math import gcd, lcm
from typing import NamedTuple

from mindspeed_ext.dist_train.config import SubModel
from mindspeed_ext.dist_train.placement import Placement
from mindspeed_ext.process_groups.divisibility import require_divisible


class Cut(NamedTuple):
    dp: int
    span: int
    #: The samples that a replica takes in one forward step.
    share: int

    @property
    def replica_set(self) -> int:
        """The replicas that take part in one microbatch."""
        return self.dp // self.span

    @property
    def round(self) -> int:
        """The samples that all replicas take in one forward step each."""
        return self.dp * self.share

    def of(self, samples: list[int], replica: int) -> list[list[int]]:
        """The microbatches of `replica`, out of whole rounds of samples."""
        starts = range(replica * self.share, len(samples), self.round)
        return [samples[start : start + self.share] for start in starts]


@dataclass(frozen=True)
class Batches:
    placement: Placement
    #: In one microbatch of the job.
    samples: int
    cuts: dict[str, Cut]

    @classmethod
    def of(cls, placement: Placement, size: int, flag: str = "--micro-batch-size") -> "Batches":
        """Each replica of the main sub-model takes `size` samples of a microbatch."""
        config = placement.config
        samples = size * placement.layouts[config.main.name].dp
        cuts = {model.name: _cut(placement, model, size, flag) for model in config.models}
        return cls(placement, samples, cuts)

    @property
    def multiple(self) -> int:
        """What a global batch must be a multiple of."""
        return lcm(*(cut.round for cut in self.cuts.values()))

    @property
    def is_even(self) -> bool:
        """Whether all sub-models have the job's microbatches."""
        return self.multiple == self.samples

    def microbatches(self, global_batch_size: int, flag: str = "--global-batch-size") -> int:
        """How many of the job's microbatches a step has."""
        config = self.placement.config
        for model in (config.main, *config.models):
            cut = self.cuts[model.name]
            with model.blamed():
                factors = {"micro-batch size": cut.share, "DP": cut.dp}
                require_divisible(flag, global_batch_size, factors, self.multiple)
        return global_batch_size // self.samples


def _cut(placement: Placement, model: SubModel, size: int, flag: str) -> Cut:
    main, dp = placement.config.main.name, placement.layouts[model.name].dp
    main_dp = placement.layouts[main].dp
    samples = size * main_dp
    least = dp // gcd(samples, dp)
    span = model.span or (least if model.shares else 1)
    if dp % span:
        raise model.error(f"span {span} does not divide its DP {dp}.")
    if span % least:
        works = next(n for n in range(size, size + dp) if n * main_dp * span % dp == 0)
        other = "" if model is placement.config.last else f", or `span: {least}`"
        by_span = f" / span {span}" if span > 1 else ""
        raise model.error(
            f"a microbatch has {flag} {size} x DP {main_dp} of '{main}' (main_dp) = {samples} "
            f"samples, which its DP {dp}{by_span} does not divide. "
            f"{flag} {works} would do{other}."
        )
    return Cut(dp, span, samples * span // dp)
