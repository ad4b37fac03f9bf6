"""The workers' base seed, from which each one's generators start. Only this file derives one."""

from shim.sampling.seeds import EpochSeed, mix


class BaseSeed:
    """One draw of torch's. A persistent loader makes one in its life, and others one an epoch."""

    def __init__(self, value: int) -> None:
        self.value = value
        self._issued = 0

    def issue(self) -> int:
        """Return a seed for new workers. The first get torch's, and later ones need new draws."""
        self._issued += 1
        return self.value if self._issued == 1 else mix(self.value, "again", self._issued) >> 2

    @classmethod
    def resumed(cls, value: int, at: int) -> "BaseSeed":
        """Return a seed with new draws, for a run that goes on from batch or epoch `at`."""
        return cls(mix(value, at) >> 2)

    @staticmethod
    def of_seeded(seed: EpochSeed) -> int:
        return seed.own("workers") >> 2
