"""Prepares a rank's sockets before it joins the others: how many it may open, and where Gloo listens.

The defaults of both work on one machine and fail on a cluster. The usual soft limit of 1,024 open files is too low for
a large job, and Gloo may pick a network interface that other nodes cannot reach.
"""

import ipaddress
import os
import resource
import socket
import sys
from contextlib import suppress
from typing import TYPE_CHECKING

from megatrain.errors import UserError
from megatrain.parallel.launchers import Launch

if TYPE_CHECKING:
    from torch.distributed import Store

GLOO_INTERFACE = "GLOO_SOCKET_IFNAME"
# Each rank has two connections to the store: one for its process groups, and one for its watchdog. On CPUs, the groups
# that carry tensors are Gloo's too, and each of them connects every pair of its ranks.
SOCKETS_PER_RANK = {"cuda": 2, "cpu": 6}
OTHER_FILES = 128  # the least that a rank needs for libraries, data, logs and its own few sockets
MACOS_MAX_OPEN_FILES = 10240  # macOS reports no hard limit, but refuses a soft one above this


def raise_open_file_limit(launch: Launch, device_type: str) -> None:
    """Raises the soft limit to the hard one, and refuses a job that would run out of sockets even so.

    Every rank connects to a key-value store, which rank 0 serves, or the torchrun that started it.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = max(soft, MACOS_MAX_OPEN_FILES) if hard == resource.RLIM_INFINITY else hard
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" and sys.platform == "linux":
        # The store is in torchrun, this process's parent, so that needs the higher limit too.
        with suppress(OSError):  # in a container, the parent may be out of reach
            resource.prlimit(os.getppid(), resource.RLIMIT_NOFILE, (limit, hard))
    needed = OTHER_FILES + SOCKETS_PER_RANK[device_type] * launch.size
    if 0 <= limit < needed:  # no limit at all can be a negative number
        raise UserError(
            f"a job of {launch.size} ranks needs at least {needed} open files, and the hard limit (ulimit -Hn) on "
            f"{socket.gethostname()} is {limit}. Raise it: `nofile` in limits.conf, LimitNOFILE for slurmd, or "
            "docker run --ulimit nofile=1048576"
        )


def choose_gloo_interface(launch: Launch, master: tuple[str, int], store: "Store") -> None:
    """Has Gloo listen on the interface that routes to the master, unless the user chose one. All ranks call this.

    Left alone, Gloo listens where the node's own name resolves to, and on loopback if it does not resolve.
    """
    address = _source_address(*master)
    store.set(f"address/{launch.rank}", address)
    if chosen := os.environ.get(GLOO_INTERFACE):
        interfaces = _interfaces()
        if any(name not in interfaces for name in chosen.split(",")):
            here = socket.gethostname()
            raise UserError(f"{GLOO_INTERFACE}={chosen}, but the interfaces of {here} are {', '.join(interfaces)}")
        return
    if _is_loopback(address):
        # On the master itself, its name often resolves to loopback. Then the route to another node decides, if any.
        others = (found.decode() for found in store.multi_get([f"address/{rank}" for rank in range(launch.size)]))
        if remote := next((other for other in others if not _is_loopback(other)), None):
            address = _source_address(remote, master[1])
    os.environ[GLOO_INTERFACE] = _interface_with(address)


def _source_address(host: str, port: int) -> str:
    """Returns this node's end of the route to a host. Connecting a datagram socket sends no packet."""
    family, kind, _, _, target = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(target)
        return probe.getsockname()[0]


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _interface_with(address: str) -> str:
    """Returns the name of the network interface that has this address."""
    for name, addresses in _interfaces().items():
        if address in addresses:
            return name
    raise UserError(f"no network interface has this node's address {address}; name one in {GLOO_INTERFACE}")


def _interfaces() -> dict[str, list[str]]:
    """Returns each interface's addresses, without the scope that a link-local IPv6 address carries."""
    import psutil

    return {name: [entry.address.partition("%")[0] for entry in found] for name, found in psutil.net_if_addrs().items()}
