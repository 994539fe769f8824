"""A stand-in for NCCL: gloo underneath, but it takes only the pretend accelerator's tensors."""

from functools import cache, partial

import torch
import torch.distributed as dist

from tests.accelerator import pretend

BACKEND = "pretend_ccl"
_OPERATORS = ("allreduce_", "broadcast_", "allgather_", "_allgather_base_", "_reduce_scatter_base_")


@cache
def _on_the_host(group):
    """A group that gives the CPU's tensors to this one's backend."""
    twin = dist.ProcessGroup(group.get_group_store(), group.rank(), group.size())
    backend = group._get_backend(torch.device(pretend.NAME))
    twin._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, backend)
    return twin


def _run(operator, *args):
    place = [each.name for each in operator._schema.arguments].index("process_group")
    group = _on_the_host(dist.ProcessGroup.unbox(args[place]))
    tensors = pretend.each_tensor(pretend.as_host, args[:place])
    *_, work = operator(*tensors, group.boxed(), *args[place + 1 :])
    dist.Work.unbox(work).wait()
    # DDP reads the result from the work, which must then have the device's tensors.
    done = torch.futures.Future()
    done.set_result(args[0])
    return args[0], torch._C._distributed_c10d._create_work_from_future(done).boxed()


@cache
def install():
    device = pretend.install()
    dist.Backend.register_backend(BACKEND, dist.ProcessGroupGloo, devices=[pretend.NAME])
    dist.Backend.default_device_backend_map[pretend.NAME] = BACKEND
    operators = [getattr(torch.ops.c10d, name).default for name in _OPERATORS]
    pretend.register("c10d", "PrivateUse1", {each: partial(_run, each) for each in operators})
    return device
