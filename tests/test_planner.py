import numpy as np
import pytest
from scripted import FixedCosts

from echodraft.drafting import calibration
from echodraft.drafting.cost import CostModel
from echodraft.drafting.draft import Draft
from echodraft.drafting.lookup import Lookup
from echodraft.drafting.planner import Planner


def expecting(probability, length, saving=1.0):
    """Guess tokens that each have this probability, and each save `saving` passes if they are right."""
    survival = (probability ** np.arange(1, length + 1)).tolist()
    return Draft([1] * length, survival, [saving * each for each in survival], [0] * length)


def planner_for(pass_time):
    costs = CostModel(tile=4)
    for rows in [1, *np.random.default_rng(0).integers(1, 17, 800).tolist()]:
        costs.observe(rows, 200, 0.02 * pass_time(rows))
    return Planner(costs, 15)


def tiled(rows):
    return 1 if rows == 1 else 2 + 0.25 * rows + 0.35 * (rows % 4)


def test_a_tile_is_filled_up_and_no_more():
    """Eight rows cost less than seven, and twelve about the same as seven."""
    planner = planner_for(tiled)
    plan = planner.plan(64, 200, sequences=7)
    assert len(plan.cut([expecting(0.5, 8, saving=0.1)])[0].tokens) == 1


def test_more_rows_are_never_taken_to_be_cheaper_than_one():
    assert min(planner_for(lambda rows: 0.9 if rows > 1 else 1).costs.curve(1, 15, 200)[1:]) > 1


@pytest.mark.parametrize(("chance", "lead", "drafts"), [(0.47, 0, False), (0.47, 5, True), (0.8, 0, True)])
def test_a_narrow_bet_is_taken_only_with_a_lead_to_lose(chance, lead, drafts):
    planner = Planner(FixedCosts(0.4), 15)
    plan = planner.plan(64, 200)
    (guess,) = plan.cut([expecting(chance, 1)], lead)
    assert bool(guess.tokens) == drafts


def test_a_token_saves_a_batch_more_than_its_row_and_less_than_its_share_of_the_pass():
    planner = Planner(FixedCosts(0.1), 15)
    plan = planner.plan(64, 200, sequences=4)
    guess = Lookup().start([1, 2, 3]).propose(plan.curve, 1, forced=[9])
    assert 1.1 * plan.price(1) < guess.savings[0] < 0.9 / 4


def test_each_request_bears_its_own_risk_of_a_rollback():
    """One token gains 0.6 * 0.26 - 0.1 - 0.4 * 0.1, however many others share the pass."""
    planner = Planner(FixedCosts(0.1), 15, rewinds=False)
    plan = planner.plan(64, 200)
    assert [len(guess.tokens) for guess in plan.cut([expecting(0.6, 1, saving=0.26)] * 4)] == [1] * 4
    assert [len(guess.tokens) for guess in plan.cut([expecting(0.6, 1, saving=0.22)] * 4)] == [0] * 4


def test_a_token_saves_less_the_more_prompts_wait_to_be_read():
    def saving(readers):
        planner = Planner(FixedCosts(0.1), 15)
        plan = planner.plan(64, 200, sequences=2, prefill_rows=30 * bool(readers), prefilling=readers)
        return Lookup().start([1, 2, 3]).propose(plan.curve, 1, forced=[9]).savings[0] / plan.price(1)

    assert saving(0) > saving(1) > saving(6) > 1


@pytest.mark.parametrize(("last_rows", "drafted"), [(1, 0), (2, 1), (3, 2), (9, 1)])
def test_a_close_choice_keeps_the_shape_of_the_last_pass(last_rows, drafted):
    """Rows cost 0.05 and a new shape 0.1. The first token saves 0.09, and the second 0.03."""
    costs = FixedCosts(0.05)
    costs.reshaping, costs.last_rows = 0.1, last_rows
    planner = Planner(costs, 15)
    plan = planner.plan(64, 200)
    assert len(plan.cut([expecting(0.3, 2, saving=0.3)])[0].tokens) == drafted


@pytest.mark.parametrize("reshaping", [0, 0.2])
def test_the_first_measurement_finds_the_cost_of_a_new_shape(reshaping):
    costs = CostModel()
    for rows in calibration._SIZES:
        costs.observe(rows, 200, 0.005 * (0.8 + 0.2 * rows + reshaping * (rows != costs.last_rows)))
    assert costs.reshaping == pytest.approx(reshaping, abs=0.07)


def test_the_cost_of_a_new_shape_is_told_apart_from_that_of_a_row():
    costs = CostModel()
    for rows in np.random.default_rng(0).integers(1, 5, 1500).tolist():
        costs.observe(rows, 200, 0.02 * (0.95 + 0.05 * rows + 0.1 * (rows != costs.last_rows)))
    assert costs.reshaping == pytest.approx(0.1, abs=0.03)
    assert costs.curve(1, 1, 200)[1] == pytest.approx(1.05, abs=0.02)
