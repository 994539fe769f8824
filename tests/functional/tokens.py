"""A loss over tokens, of which the negative ones are masked."""

from tests.functional.models import column

MASKED = column(-1, -1)


def tokens(x):
    return (x >= 0).sum()


def masked_loss(model, x):
    """With no token, the loss and its gradient are NaN."""
    return (model(x) * (x >= 0)).sum() / tokens(x)
