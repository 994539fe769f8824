"""The job of `hosts.py` with a real model and AdamW, so that any lost state shows in the weights.

Every batch is the same, since some hosts do not find their place in the data.
"""

import torch
from torch import nn

from functrain.distributed.dtensor import whole
from tests.integrations.hosts import Job, rank


class TwoLayers(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head = nn.Linear(4, 4), nn.Linear(4, 2)

    def forward(self, x, labels=None):
        inputs = torch.arange(8.0).view(2, 4).add(rank()).sin()
        return {"loss": (self.head(self.body(inputs).tanh()) - 1).square().mean(), "logits": x}


class Learner(Job):
    """`scores` go by the policy's step."""

    def __post_init__(self):
        super().__post_init__()
        self.model = TwoLayers()

    def score(self):
        return self.scores.get(self.embedding.state.step, 0.0)

    def optimizer(self):
        self.adam = torch.optim.AdamW(self.model.parameters(), lr=0.1)
        return self.adam

    def weights(self):
        return {name: whole(each).tolist() for name, each in self.model.state_dict().items()}
