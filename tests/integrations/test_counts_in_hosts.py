"""A policy that goes by tokens, in all four hosts."""

import pytest

import functrain as ft
from functrain import policies
from tests.integrations.hosts import HOSTS, Job, join_as_a_launcher_would, world_size
from tests.ranks import run_ranks


def train_and_resume(name, folder):
    """Each batch has 10 tokens, so an epoch's updates have 20, 20 and 10 on each rank."""
    ranks, rates = world_size(), []
    for limit in (30, 100):
        policy = ft.chain(
            policies.follow_schedule(lambda tokens: tokens / ranks / 1024, by="tokens"),
            policies.keep_latest(ft.every(tokens=25)),
            policies.stop_after(tokens=limit * ranks),
        )
        job = Job(counts={"tokens": ft.Count(10)})
        state = HOSTS[name](policy, folder / name, job)
        rates.append([rate * 1024 for rate in job.rates])
    return rates, dict(state.counts)


RATES = [[0, 20], [40, 50, 70, 90]]


@pytest.mark.parametrize("name", HOSTS)
def test_a_hosts_micro_batches_are_summed_and_a_resume_counts_on(name, tmp_path):
    assert train_and_resume(name, tmp_path) == (RATES, {"tokens": 100})


def in_every_host(folder):
    join_as_a_launcher_would()
    return [train_and_resume(name, folder) for name in HOSTS]


@pytest.mark.long
def test_a_hosts_ranks_are_summed_once(tmp_path):
    assert run_ranks(in_every_host, 2, tmp_path) == [[(RATES, {"tokens": 200})] * 4] * 2
