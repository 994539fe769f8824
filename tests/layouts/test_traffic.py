from tests.layouts.traffic import measure
from tests.ranks import run_ranks


def test_more_ranks_bring_no_more_collectives_and_no_larger_answer_to_a_sync(tmp_path):
    two, four = (run_ranks(measure, n, tmp_path / str(n), "fsdp")[-1] for n in (2, 4))
    assert two["step"] == four["step"] == (0, 0)
    assert two["sync"] == four["sync"]
    assert two["sync"][0] == 1
    assert two["save"][0] == four["save"][0]
