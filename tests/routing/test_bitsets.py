import random
from collections import Counter

import pytest

from meshfleet.routing.bitsets import Totals, slots


@pytest.mark.parametrize("seed", range(20))
def test_totals_agree_with_plain_addition(seed):
    rng = random.Random(seed)
    totals, expected = Totals(), Counter()
    for _ in range(rng.randrange(1, 40)):
        agents, points = rng.sample(range(200), rng.choice([1, 5, 150])), rng.randrange(1, 3000)
        totals.add(sum(1 << slot for slot in agents), points)
        expected.update(dict.fromkeys(agents, points))
    levels = list(totals.descending(2**200 - 1))
    assert [total for total, _ in levels] == sorted(set(expected.values()), reverse=True)
    assert {slot: total for total, agents in levels for slot in slots(agents)} == expected
