"""A job that is days in is taken over with its counters."""

import pytest
import torch

import functrain as ft
from functrain import history, policies
from functrain.errors import ConfigError
from tests.toy import Toy

AT = ft.TrainState(step=500, epoch=2, counts={"tokens": 5000})
CHAIN = (
    policies.follow_schedule(lambda step: 1 + step // 503),
    policies.keep_latest(ft.every(steps=4), n=9),
)


def take_over(folder, tokens, at=AT):
    toy = Toy(folder, *CHAIN, policies.stop_after(tokens=tokens), accept=["data"])  # it has none
    torch.nn.init.constant_(toy.model.weight, 500)
    with toy.runner as runner:
        state = runner.start(at=at)
        while not state.stopped:
            toy.update()
            state = runner.step(state, {"loss": 1.0, "tokens": ft.Count(10)})
        return runner.finish(state), toy.weight


@pytest.mark.filterwarnings("error")
def test_it_resumes_replays_and_forks_like_any_other(tmp_path):
    take_over(tmp_path / "a", 5020)
    state, weight = take_over(tmp_path / "a", 5050)
    assert (state.step, state.epoch, state.counts, weight) == (505, 2, {"tokens": 5050}, 507)
    recording = history.read(tmp_path / "a")
    assert list(recording.curve("lr")[0]) == [501, 502, 503, 504, 505]
    assert (
        history.replay(ft.chain(*CHAIN, policies.stop_after(tokens=5050)), recording).state == state
    )
    assert take_over(ft.fork(tmp_path / "a", tmp_path / "b", 504), 5060)[1] == 509


def test_a_count_that_the_policy_goes_by_must_be_given(tmp_path):
    with pytest.raises(
        ConfigError, match=r"counts\.tokens +was not counted, so it is 0 at step 500"
    ):
        take_over(tmp_path, 5050, ft.TrainState(step=500))


def test_another_runs_state_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="use fork"):
        take_over(tmp_path / "b", 5050, take_over(tmp_path / "a", 5020)[0])
