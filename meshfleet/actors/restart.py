"""Whether to restart, when, and who else: policy as data, and the decision as a pure function."""

import random
from collections.abc import Iterable
from dataclasses import dataclass

from meshfleet.model.spec import Strategy


@dataclass(frozen=True)
class RestartPolicy:
    attempts: float = 3  # the first included; `math.inf` never gives up
    base: float = 1.0  # seconds before the second attempt
    factor: float = 2.0
    jitter: float = 0.2  # so that children which failed together do not return together
    cap: float = 300.0

    def __post_init__(self) -> None:
        if self.attempts < 1 or self.base < 0 or self.factor < 1 or self.cap < 0 or not 0 <= self.jitter < 1:
            raise ValueError(f"not a usable policy: {self}")

    def delay(self, failed_attempt: int) -> float:
        growth = self.factor ** min(failed_attempt - 1, 64)  # past any cap, and short of overflow
        return min(self.base * growth, self.cap) * random.uniform(1 - self.jitter, 1 + self.jitter)


@dataclass(frozen=True)
class Restart:
    delay: float
    siblings: tuple[str, ...] = ()  # to be stopped, and started again with the one that failed


def decide(
    strategy: Strategy, policy: RestartPolicy, attempt: int, failed: str, order: Iterable[str]
) -> Restart | None:
    """What follows a failed attempt, among children in their starting order. None is for good."""
    if attempt >= policy.attempts:
        return None
    delay = policy.delay(attempt)
    if strategy == "one_for_one":
        return Restart(delay)
    children = list(order)
    first = 0 if strategy == "one_for_all" else children.index(failed)
    return Restart(delay, tuple(child for child in children[first:] if child != failed))
