import pytest

from tests.kills import kill_and_resume


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize(("ranks", "kills"), [(1, 6), (2, 2)])
def test_a_run_killed_at_random_ends_as_an_unbroken_one(tmp_path, ranks, kills, background):
    assert kill_and_resume(tmp_path, kills=kills, ranks=ranks, background=background) >= 1
