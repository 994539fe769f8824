"""Which logs a service is sent, after crashes, outages and changes of machine."""

import operator
import random

import pytest

from functrain.journal.logs import Entry, Start
from functrain.trackers.backlog import Backlog


def segment(name, parent, step, last, value=1.0):
    """It starts at `step`, and logs each step up to `last`."""
    steps = enumerate(range(step + 1, last + 1))
    return [Start(name, parent, step), *(Entry(name, n, s, s, 0, {"x": value}) for n, s in steps)]


def follow(journal, position, most=None):
    """The points that are sent, and the position after them."""
    backlog, sent = Backlog(reversed([*enumerate(journal)]), position, operator.eq), []
    for each in journal[backlog.offset :]:
        if len(sent) != most and isinstance(each, Entry) and (values := backlog.take(each)):
            sent.append((each.step, values["x"]))
    return sent, backlog.position


A = segment("a", None, 0, 7)


@pytest.mark.parametrize(
    ("journal", "position", "steps"),
    [
        (A, {}, [1, 2, 3, 4, 5, 6, 7]),
        (A, {"a": 7}, []),
        (A + segment("b", "a", 3, 8), {"a": 1}, [2, 3, 4, 5, 6, 7, 8]),
        (A + segment("b", "a", 3, 8), {"a": 5}, [6, 7, 8]),
        (A + segment("b", "a", 3, 8, value=2.0), {"a": 5}, [4, 5, 6, 7, 8]),
        # The start that the service heard from last was on a machine that is lost.
        (A + segment("c", "a", 3, 5), {"a": None, "b": 1}, [4, 5]),
        # The checkpoint of step 6 was missing at one start, and then put back.
        (A + segment("b", "a", 3, 3) + segment("c", "a", 6, 8), {"a": 2}, [3, 4, 5, 6, 7, 8]),
    ],
)
def test_a_service_is_sent_what_it_lacks(journal, position, steps):
    assert [step for step, _ in follow(journal, position)[0]] == steps


def test_a_resume_reads_only_the_end_of_a_long_journal():
    journal = segment("a", None, 0, 1000) + segment("b", "a", 990, 2000)
    position = follow(journal, {"a": 995})[1]
    unread = reversed([*enumerate(journal + segment("c", "b", 1990, 1990))])
    Backlog(unread, position, operator.eq)
    assert position == {"a": None, "b": 1010} and len(list(unread)) == 2000


@pytest.mark.parametrize("seed", range(300))
def test_whatever_the_crashes_and_outages_each_point_arrives_once(seed):
    chance, journal, position, received = random.Random(seed), [], {}, []
    parent, saved = None, 0
    for name in "abcdefgh":
        last = saved + chance.randrange(8) if name != "h" else 60
        whole = segment(name, parent, saved, last)
        for length in sorted(chance.choices(range(1, len(whole) + 1), k=2)):
            sent, position = follow(journal + whole[:length], position, chance.randrange(7))
            received += sent
        journal += whole
        if parent is None or chance.random() < 0.5:
            parent, saved = name, chance.randint(saved, last)
    received += follow(journal, position)[0]
    assert [step for step, _ in received] == list(range(1, 61))
