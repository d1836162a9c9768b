import numpy as np
import pytest
from scripted import FixedCosts

from echodraft import Drafter
from echodraft.drafting.cost import CostModel
from echodraft.drafting.planner import Bid, Planner
from echodraft.drafting.rules import Guess


class Expecting:
    """Guesses tokens that each have this chance, and each save `saving` passes if they are right."""

    def __init__(self, chance, length, saving=1.0):
        self.survival, self.saving = (chance ** np.arange(1, length + 1)).tolist(), saving

    def _guess(self, cost, limit, given=()):
        count = len(self.survival)
        return Guess([1] * count, self.survival, [self.saving * chance for chance in self.survival], [0] * count)


def planner_for(pass_time):
    costs = CostModel(tile=4)
    for rows in [1, *np.random.default_rng(0).integers(1, 17, 800).tolist()]:
        costs.observe(rows, 200, 0.02 * pass_time(rows))
    return Planner(costs, 15)


def tiled(rows):
    return 1 if rows == 1 else 2 + 0.25 * rows + 0.35 * (rows % 4)


def test_a_tile_is_filled_up_and_no_more():
    """Eight rows cost less than seven, and twelve about the same as seven."""
    bids = [Bid(Expecting(0.5, 8, saving=0.1), 64)]
    assert len(planner_for(tiled).plan(bids, 7, 64, 200)[0].tokens) == 1


def test_more_rows_are_never_taken_to_be_cheaper_than_one():
    assert min(planner_for(lambda rows: 0.9 if rows > 1 else 1).costs.curve(1, 15, 200)[1:]) > 1


@pytest.mark.parametrize(("chance", "lead", "drafts"), [(0.47, 0, False), (0.47, 5, True), (0.8, 0, True)])
def test_a_narrow_bet_is_taken_only_with_a_lead_to_lose(chance, lead, drafts):
    planner = Planner(FixedCosts(0.4), 15)
    (guess,) = planner.plan([Bid(Expecting(chance, 1), 64, lead=lead)], 1, 64, 200)
    assert bool(guess.tokens) == drafts


def test_a_token_saves_a_batch_more_than_its_row_and_less_than_its_share_of_the_pass():
    planner = Planner(FixedCosts(0.1), 15)
    (guess,) = planner.plan([Bid(Drafter().start([1, 2, 3]), 1, forced=[9])], 4, 64, 200)
    assert 1.1 * planner.price(1) < guess.savings[0] < 0.9 / 4
