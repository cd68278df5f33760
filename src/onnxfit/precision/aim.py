"""Where a search tries next, between a trial that failed and one that passed."""

AIM = 0.9
"""Of the margin, so that a plan which is a little off its forecast still has it."""
BROKEN = 30.0
"""Past this strain an error is no longer in proportion to its causes."""


def share_to_keep(failed: float, passed: float) -> float:
    """From two trials' strains, return how much of the blame between them the next may have.

    Squared errors add up as blame does.
    """
    high, low = min(failed, BROKEN) ** 2, passed**2
    return min(max((AIM**2 - low) / (high - low), 0.0), 0.8)
