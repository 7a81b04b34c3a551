"""Any mix of tenants, shares and loads keeps the promises. `make soak` draws many more."""

import pytest

from tests.slicing import mixes
from tests.slicing.promises import broken_promises, run


@pytest.mark.parametrize("seed", range(12))
def test_a_mix_keeps_the_promises(seed):
    description, model, tenants = mixes.draw(seed)
    assert broken_promises(*run(model, tenants, seed=seed)) == [], description
