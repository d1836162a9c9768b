"""The drafter, the cost of checking its guesses, and the choice of how many to send."""
