"""An update that the fp16 scaler skips, with torch's real scaler on the CPU."""

import pytest
import torch

import functrain as ft
from functrain import history, policies
from tests.integrations.hosts import HOSTS
from tests.integrations.learning import Learner


class Overflowing(Learner):
    """The second update's loss and gradients are infinite."""

    fused = False

    def optimizer(self):
        self.model.register_forward_hook(self._spoil)
        self.adam = torch.optim.AdamW(self.model.parameters(), fused=self.fused)
        return self.adam

    def _spoil(self, module, inputs, outputs):
        factor = torch.inf if self.embedding.state.step == 1 else 1
        return {**outputs, "loss": outputs["loss"] * factor}


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("name", HOSTS)
def test_it_is_a_step_that_says_so_and_no_divergence(name, fused, tmp_path):
    job = Overflowing(scaler=torch.amp.GradScaler("cpu", init_scale=4))
    job.fused = fused
    if name == "transformers":  # Accelerate would not unscale before it clips, with no GPU
        job.host_options = {"max_grad_norm": 0}
    policy = ft.chain(policies.stop_on_nonfinite(), policies.stop_after(steps=4))
    assert HOSTS[name](policy, tmp_path, job).stopped.message == "reached 4 steps"
    steps = [each for each in history.read(tmp_path).events() if isinstance(each, ft.Measured)]
    assert [each.metrics["skipped"] for each in steps] == [0, 1, 0, 0]
    assert job.adam.state[job.model.head.weight]["step"] == 3
