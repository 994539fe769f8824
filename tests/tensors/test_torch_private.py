"""A failure here means that torch has changed a private name. The test's id says which."""

import inspect
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils import checkpoint

import functrain
from functrain.tensors import torch_private as private


def module_tables():
    norm = nn.BatchNorm1d(1)
    assert private.parameters_of(norm) is vars(norm)[private.PARAMETERS]
    assert private.buffers_of(norm) is vars(norm)[private.BUFFERS]
    assert private.parameters_of(norm)["weight"] is norm.weight
    assert private.buffers_of(norm)["running_mean"] is norm.running_mean
    assert private.children_of(nn.Sequential(norm, norm)) == {"0": norm, "1": norm}


def hooks():
    module = nn.Identity()
    module.register_forward_pre_hook(min)
    module.register_forward_hook(max)
    assert [list(each.values()) for each in private.forward_hooks_of(module)] == [[min], [max]]


def loading():
    module = nn.Identity()
    module.register_buffer("cache", torch.ones(1), persistent=False)
    module.register_load_state_dict_pre_hook(min)
    module.register_load_state_dict_post_hook(max)
    assert private.unsaved_buffers_of(module) == {"cache"}
    assert [len(each) for each in private.load_hooks_of(module)] == [1, 1]
    assert private.LOAD_OWN_STATE in vars(nn.Module)


def compiled_child():
    module = nn.Linear(1, 1)
    wrapper = torch.compile(module, backend="eager")
    assert dict(wrapper.named_children()) == {private.COMPILED_CHILD: module}


def checkpointed_child():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    module = nn.Linear(1, 1)
    assert dict(checkpoint_wrapper(module).named_children()) == {private.CHECKPOINTED_CHILD: module}


def checkpoint_functions():
    output = checkpoint.checkpoint(torch.sin, torch.ones(1, requires_grad=True), use_reentrant=True)
    assert output.grad_fn.name() == private.REENTRANT_NODE
    assert torch.__version__ >= "2.10" or hasattr(checkpoint, private.SAVES_INPUTS)


def layer_versions():
    assert getattr(nn.BatchNorm1d(1).state_dict(), private.LAYER_VERSIONS)[""]["version"] == 2


def last_rates():
    scheduler = torch.optim.lr_scheduler.StepLR(torch.optim.SGD([torch.ones(1)]), 1)
    setattr(scheduler, private.LAST_RATES, [7.0])
    assert scheduler.get_last_lr() == [7.0]


def version():
    tensor = torch.ones(1)
    assert [private.version_of(tensor), private.version_of(tensor.add_(1))] == [0, 1]


def sparse_parts():
    tensor = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (2,), check_invariants=True)
    assert private.sparse_indices(tensor).tolist() == [[1, 1]]
    assert private.sparse_values(tensor).tolist() == [2, 3]


def mps_generator():
    if torch.mps.is_available():
        assert isinstance(private.mps_generator_of(torch.mps), torch.Generator)
    assert not inspect.signature(torch.mps._get_default_mps_generator).parameters


def bad_fork():
    assert private.is_lost_in_fork(torch.cuda) is False


def file_writer():
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter("events") as writer:
        assert hasattr(private.file_writer_of(writer), "add_summary")


def pinning():
    assert private.pin_memory({"name": ["a"]}) == {"name": ["a"]}


def foreach():
    arguments = {"add": [1], "mul": [2], "mul_": [2], "clamp_min": [4], "clamp_max": [1]}
    for name, others in (arguments | {"norm": [], "lerp": [torch.ones(2), 0.5]}).items():
        ours, theirs = torch.tensor([3.0, 4.0]), torch.tensor([3.0, 4.0])
        listed = [[each] if torch.is_tensor(each) else each for each in others]
        (result,) = private.FOREACH[name]([ours], *listed) or [ours]
        assert torch.equal(result, getattr(theirs, name)(*others)), name


def fused_adam():
    weight, mean, square = torch.zeros(3, 1)
    options = {"lr": 0.25, "beta1": 0.5, "beta2": 0.5, "weight_decay": 0.0, "eps": 0.0}
    lists = [weight], [torch.tensor([2.0])], [mean], [square], [], [torch.ones(())]
    private.fused_adam(*lists, **options, amsgrad=False, maximize=False)
    assert [weight.item(), mean.item(), square.item()] == pytest.approx([-0.25, 1, 2])


def divisors():
    x, labels = torch.ones(4, 2, requires_grad=True), torch.tensor([0, 1, 1, -100])
    means = x.mean(), x.sum() / 5, nn.CrossEntropyLoss()(x, labels), nn.MSELoss()(x[0], x[1].data)
    assert [private.divisor_of(each.grad_fn) for each in (*means, x.sum())] == [8, 5, 3, 2, None]


def layer_bases():
    layers = nn.Dropout2d(), nn.SyncBatchNorm(1), nn.InstanceNorm1d(1), nn.LayerNorm(1)
    assert [isinstance(each, private.TRAINS_DIFFERENTLY) for each in layers] == [1, 1, 0, 0]


def scheduler_mark():
    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters())
    assert not private.has_scheduler(optimizer)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    assert private.has_scheduler(optimizer)


def gradient_hooks():
    weight = nn.Parameter(torch.ones(1))
    assert not private.accumulation_hooks_of(weight)
    weight.register_post_accumulate_grad_hook(print)
    assert private.accumulation_hooks_of(weight)
    weight.register_hook(abs)
    assert list(private.gradient_hooks_of(weight).values()) == [abs]


def other_hooks_and_tables():
    module = nn.LSTM(1, 1)
    module.register_full_backward_pre_hook(min)
    module.register_full_backward_hook(max)
    assert [list(each.values()) for each in private.backward_hooks_of(module)] == [[min], [max]]
    assert {*private.RECURRENT_WEIGHTS, *private.MODULE_TABLES} <= vars(module).keys()
    with nn.modules.module.register_module_forward_hook(min):
        assert sum(map(len, private.GLOBAL_HOOKS)) == 1


CHECKS = {
    "_DropoutNd or _BatchNorm": layer_bases,
    "step._wrapped_by_lr_sched": scheduler_mark,
    "Tensor._post_accumulate_grad_hooks or _backward_hooks": gradient_hooks,
    "backward hooks, global hooks or _flat_weights": other_hooks_and_tables,
    "what the nodes of a mean have saved": divisors,
    "Module._parameters, _buffers or _modules": module_tables,
    "Module._forward_pre_hooks or _forward_hooks": hooks,
    "Module._load_from_state_dict, its hooks or _non_persistent_buffers_set": loading,
    "_orig_mod": compiled_child,
    "_checkpoint_wrapped_module": checkpointed_child,
    "CheckpointFunctionBackward or _NoopSaveInputs": checkpoint_functions,
    "a state dict's _metadata": layer_versions,
    "LRScheduler._last_lr": last_rates,
    "Tensor._version": version,
    "Tensor._indices or _values": sparse_parts,
    "mps._get_default_mps_generator": mps_generator,
    "cuda._is_in_bad_fork": bad_fork,
    "SummaryWriter._get_file_writer": file_writer,
    "utils.data._utils.pin_memory": pinning,
    "_foreach_*": foreach,
    "_fused_adam_": fused_adam,
}


@pytest.mark.parametrize("name", CHECKS)
def test_torchs_private_name_does_what_functrain_relies_on(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    try:
        CHECKS[name]()
    except Exception as error:
        pytest.fail(f"torch {torch.__version__} changed {name}: {error!r}. Update torch_private.py")


def test_no_other_file_uses_those_names():
    names = r'[."]_(modules|parameters|buffers|orig_mod|metadata|version|last_lr|foreach_\w*)\b'
    pattern = re.compile(rf"(?<!self){names}|\btorch(\.\w+)*\._[a-zA-Z]")
    root = Path(functrain.__file__).parent
    files = [file for file in root.rglob("*.py") if "integrations" not in file.parts]
    found = {file.name for file in files if pattern.search(file.read_text())}
    assert found == {"torch_private.py", "compiler_private.py"}
