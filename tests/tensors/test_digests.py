import pytest
import torch

from functrain.tensors.digests import digest, weight_digest
from functrain.tensors.memory import bytes_of


@pytest.mark.parametrize(
    ("tensor", "of_a_batch", "of_a_weight"),
    [
        (torch.arange(6.0).reshape(2, 3).T, "a0bcde3f90b69338", "ae89cabb46ec5dc1"),
        (torch.tensor(True), "984db1c7d136767a", "1224c402cac70fa9"),
        (torch.ones(0, 2), "115073cf50f568e9", "f4c0b06177d5908b"),
        (torch.ones(3).bfloat16(), "2eb59cc95601a6a8", "9e0917154815fab8"),
        (torch.tensor([1 + 2j]).conj(), "3dfd5c61f09dd044", "c41b4d779f31a056"),
        (torch.eye(2).to_sparse(), "7fe9d44407f638b2", "6259b105ac36d0e5"),
        (torch.arange(6).reshape(1, 6)[:, 2], "52dd6fdb61873e99", "2c8df925e6317917"),
    ],
)
def test_digests_are_those_that_stored_runs_have(tensor, of_a_batch, of_a_weight):
    assert (digest(tensor), weight_digest(tensor)) == (of_a_batch, of_a_weight)


@pytest.mark.parametrize("offset", [0, 2])
def test_memory_that_has_been_freed_is_not_read(offset):
    tensor = torch.ones(4)[offset:]
    tensor.untyped_storage().resize_(0)  # as FSDP does to its gathered weights
    with pytest.raises(RuntimeError, match="has been freed"):
        bytes_of(tensor)
