import pytest
from comparing import new_plans
from random_programs import check

BATCH = 50


@pytest.mark.parametrize("first", range(0, 300, BATCH))
def test_random_programs_behave_as_in_eager_code(first):
    with new_plans() as plans:
        compared = sum(map(check, range(first, first + BATCH)))
    assert compared >= 0.9 * BATCH and len(plans) >= BATCH
