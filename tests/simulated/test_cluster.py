"""What joining a job, and checking its ranks, does on GPUs only."""

import os
from contextlib import ExitStack
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from megatrain.errors import UserError
from megatrain.parallel.world import join
from megatrain.recovery.rank_checks import ReplicaCheck, SlowRankCheck, rank_names
from megatrain.recovery.watchdog import MachineFault
from megatrain.train.trainer import Trainer
from tests.gpu import test_ranks
from tests.launch.jobs import free_port
from tests.ranks import run_ranks
from tests.small import small_config

LIMIT = timedelta(hours=2)
UNTIL_EXIT = ExitStack()  # `run_ranks` ends with a barrier, which needs the process group


def _join_as_a_launcher_would(port):
    dist.barrier()  # or this rank could leave while another is still connecting
    dist.destroy_process_group()
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    del os.environ["GLOO_SOCKET_IFNAME"]
    world = UNTIL_EXIT.enter_context(join(LIMIT))

    with mock.patch("megatrain.precision.choice.kernel_checks", lambda *_: iter(())):
        config = small_config("parallel.engine=deepspeed", "parallel.zero_stage=3", "data.mask_documents=false")
        trainer = Trainer(config, world)
    for group in dist.distributed_c10d._world.pg_map:
        carries_tensors = group is not world.hosts.group
        assert dist.get_backend_config(group) == ("cuda:nccl" if carries_tensors else "cpu:gloo,cuda:gloo")
        assert group._get_backend(world.device).options._timeout == LIMIT

    with mock.patch.object(torch.cuda.Stream, "wait_event") as wait_event:
        trainer.initialise()
    assert wait_event.call_count == 1, "ZeRO 3's gathers must wait for the writes"

    names = rank_names(world)
    replicas = ReplicaCheck(world, trainer.engine.shards, names)
    replicas.compare(step=1)
    assert SlowRankCheck(trainer.config, trainer.model, world, names).newly_slow(waited=0.0, elapsed=1.0) == []
    if world.rank == 1:
        next(router for _, router in trainer.model.routers()).e_score_correction_bias.view(torch.int32)[1] ^= 1
    with pytest.raises(MachineFault, match="e_score_correction_bias on rank"):
        replicas.compare(step=2)
    return str(world.device)


@pytest.mark.simulated(90, 2)
def test_groups_are_nccl_alone_with_the_jobs_time_limit_and_the_ranks_check_each_other():
    assert run_ranks(2, _join_as_a_launcher_would, free_port()) == ["cuda:0", "cuda:1"]


@pytest.mark.manual
@pytest.mark.simulated(90, 2)
def test_context_parallelism_on_two_gpus():
    test_ranks.test_context_parallelism_adds_no_more_than_the_recipes_own_noise()


@pytest.mark.simulated(90, 1)
def test_a_rank_takes_the_one_gpu_bound_to_it_but_torchrun_may_not_share_one(monkeypatch):
    for name, value in {"RANK": "0", "SIZE": "1", "LOCAL_RANK": "3"}.items():
        monkeypatch.setenv(f"OMPI_COMM_WORLD_{name}", value)
    with join() as world:
        assert world.device == torch.device("cuda", 0)
    for name, value in {"RANK": "1", "WORLD_SIZE": "2", "LOCAL_RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(UserError, match="this node has 1 GPUs"), join():
        pass
