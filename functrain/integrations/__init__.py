"""Policies inside other training frameworks. Each host is a module here, and an optional extra.

`lightning`, `transformers`, `ignite` and `accelerate` run a policy, and `fitlog` is a tracker.
`Embedding` is what a further host needs.
"""

from functrain.integrations._embedding import Embedding

__all__ = ["Embedding"]
