"""Another version of torch or DeepSpeed, in which a private API has moved, is refused with the versions to install."""

import re
from importlib import metadata
from pkgutil import resolve_name

import pytest

from megatrain.errors import UserError
from tests.ranks import run_ranks
from tests.small import new_trainer, share, small_config

FSDP_STATE = "torch.distributed.fsdp._fully_shard._fsdp_state:FSDPState"
COORDINATOR = "deepspeed.runtime.zero.partitioned_param_coordinator:PartitionedParameterCoordinator"


def _refusal_without(owner, name, layout):
    delattr(resolve_name(owner), name)
    with pytest.raises(UserError) as refusal:
        trainer = new_trainer(small_config(*(f"parallel.{key}" for key in layout.split())))
        trainer.step(share(trainer))
    return str(refusal.value)


@pytest.mark.parametrize(
    ("owner", "name", "layout"),
    [
        (FSDP_STATE, "_register_root_post_backward_final_callback", ""),
        (COORDINATOR, "wait_for_external_allgather_dependencies", "engine=deepspeed zero_stage=3"),
    ],
)
def test_the_error_names_the_api_the_version_and_the_range(owner, name, layout):
    package = owner.partition(".")[0]
    for message in run_ranks(2, _refusal_without, owner, name, layout):
        assert message.startswith(f"{package} {metadata.version(package)} has no ") and f".{name}," in message
        assert re.search(rf"pip install '{package}[<>]=?\d", message)
