import pytest

from tests.kills import kill_and_resume
from tests.mishaps import run_trials
from tests.ranks import in_process


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize(("ranks", "kills"), [(1, 6), pytest.param(2, 2, marks=pytest.mark.long)])
def test_a_run_killed_at_random_ends_as_an_unbroken_one(tmp_path, ranks, kills, background):
    assert kill_and_resume(tmp_path, kills=kills, ranks=ranks, background=background) >= 1


def test_no_kill_or_mishap_costs_a_checkpoint_or_changes_a_run_silently(tmp_path):
    results = in_process(run_trials, tmp_path, range(20), timeout=600)
    assert results["equal"] >= 10 and results["told"]
