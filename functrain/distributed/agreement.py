"""Checks that all ranks have reached the same state."""

import json

import xxhash

from functrain.core.serialize import to_plain
from functrain.core.state import TrainState
from functrain.distributed.ranks import Ranks
from functrain.errors import RankError


def check_same_state(state: TrainState, ranks: Ranks) -> None:
    if ranks.size == 1:
        return
    fields = to_plain(state)
    fields |= {f"slots[{name!r}]": value for name, value in fields.pop("slots").items()}
    texts = {name: json.dumps(value, sort_keys=True) for name, value in fields.items()}
    if ranks.same(xxhash.xxh3_128_digest(json.dumps(texts, sort_keys=True).encode())):
        return
    digests = ranks.gather(
        {name: xxhash.xxh3_64_digest(each.encode()) for name, each in texts.items()}
    )
    for rank, theirs in enumerate(digests):
        for name in dict.fromkeys([*digests[0], *theirs]):
            if theirs.get(name) != digests[0].get(name):
                values = ranks.gather(texts.get(name, "nothing")[:200])
                raise RankError(
                    f"the ranks disagree on state.{name}: rank 0 has {values[0]}, and rank {rank} "
                    f"has {values[rank]}. Every rank must run the same policy on the same events, "
                    "and a policy must not read the rank, a clock or random numbers."
                )
