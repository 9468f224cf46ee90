"""A stand-in for NCCL: Gloo on the tensors' host memory, after refusing what NCCL refuses.

A group whose back end is "nccl" takes no CPU tensor. Tags are ignored, so the k-th send meets the k-th receive.
NCCL's streams are not modelled.
"""

import warnings
from datetime import timedelta
from functools import partial
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.utils._pytree import tree_leaves, tree_map

from tests.simulator.tensors import on_host

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
NUMBERS = {torch.bool, torch.int8, torch.uint8, torch.int32, torch.int64}
NUMBERS |= {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_libraries, _host_groups = [], {}


class _AnyGloo(type):
    def __instancecheck__(cls, backend):
        return isinstance(backend, dist.ProcessGroupGloo)


class ProcessGroupNCCL(metaclass=_AnyGloo):
    """Makes the Gloo back end that torch then registers for CUDA tensors."""

    Options = SimpleNamespace

    def __new__(cls, store, rank, size, options):
        return dist.ProcessGroupGloo(store, rank, size, timeout=options._timeout)


def _host_group(group):
    """A group that hands CPU tensors to the back end that this one has for CUDA tensors."""
    if group not in _host_groups:
        twin = _host_groups[group] = dist.ProcessGroup(dist.HashStore(), group.rank(), group.size())
        twin._register_backend(CPU, dist.ProcessGroup.BackendType.GLOO, group._get_backend(CUDA))
    return _host_groups[group]


def _check(name, tensors):
    if name == "recv_any_source_":
        raise RuntimeError("ProcessGroupNCCL does not support recvAnysource")
    for x in tensors:
        if x.device != torch.device("cuda", torch.cuda.current_device()):
            raise ValueError(f"NCCL's {name} was given a tensor on {x.device}, which is not this rank's GPU")
        if not x.is_contiguous():
            raise ValueError(f"NCCL's {name} needs contiguous tensors, and one has strides {x.stride()}")
        if x.dtype not in NUMBERS and ("reduce" in name or x.dtype != torch.float8_e4m3fn):
            raise TypeError(f"NCCL's {name} does not support {x.dtype}")


def _collective(op, *args):
    name = op._schema.name.partition("::")[2]
    tensors = [x for x in tree_leaves(args) if torch.is_tensor(x)]
    _check(name, tensors if name != "barrier" else [])
    given = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False))
    given["process_group"] = _host_group(dist.ProcessGroup.unbox(given["process_group"])).boxed()
    given |= {"tag": 0} if "tag" in given else {}
    twins = {id(x): on_host(x) for x in tensors}
    result = op(*tree_map(lambda x: twins.get(id(x), x), list(given.values())))
    originals = {id(twins[id(x)]): x for x in tensors}
    return tree_map(lambda x: originals.get(id(x), x), result)


def install():
    distributed_c10d._NCCL_AVAILABLE, distributed_c10d.default_pg_nccl_timeout = True, timedelta(minutes=10)
    dist.ProcessGroupNCCL = distributed_c10d.ProcessGroupNCCL = ProcessGroupNCCL
    dist.ProcessGroupGloo._add_ephemeral_timeout = lambda *_: None  # which Inductor asks of NCCL
    _libraries.append(library := torch.library.Library("c10d", "IMPL"))
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("c10d::") and torch._C._dispatch_has_kernel_for_dispatch_key(name, "CUDA"):
            op = getattr(torch.ops.c10d, name.removeprefix("c10d::")).default
            with warnings.catch_warnings(action="ignore"):  # that a kernel is replaced
                library.impl(op, partial(_collective, op), "CUDA", allow_override=True)
