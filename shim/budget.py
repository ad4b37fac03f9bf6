"""Keeping a check within a share of the time of the work that it checks."""

import dataclasses


@dataclasses.dataclass(slots=True)
class Budget:
    """A check is due once `seconds_left` of work have been done. So a new one is due at once."""

    share: float
    seconds_left: float = 0.0

    def charge(self, seconds: float) -> None:
        """A check has taken this long."""
        self.seconds_left = seconds / self.share
