"""What Accelerate's FSDP cannot do, under its own `Accelerator` or under a transformers Trainer."""

from typing import Any

from accelerate import DistributedType
from accelerate.utils import compare_versions

from functrain.errors import ConfigError
from functrain.integrations._hosts import handler_under_sharding


def check_fsdp(accelerator: Any, *, handles_stages: bool) -> None:
    if accelerator.distributed_type != DistributedType.FSDP:
        return
    if handles_stages:
        raise handler_under_sharding("Accelerate's FSDP")
    if getattr(accelerator, "is_fsdp2", False) and compare_versions("accelerate", "<", "1.13"):
        raise ConfigError(
            "before version 1.13, Accelerate does not load a sharded optimizer's state under "
            "FSDP2, so a resume would not be exact. Run: pip install --upgrade accelerate"
        )
