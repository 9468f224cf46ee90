"""Prepares a rank's sockets: how many it may open, and the network interface on which Gloo listens."""

import ipaddress
import os
import resource
import socket
from typing import TYPE_CHECKING

from megatrain.errors import UserError
from megatrain.parallel.launchers import Launch

if TYPE_CHECKING:
    from torch.distributed import Store

GLOO_INTERFACE = "GLOO_SOCKET_IFNAME"
STORE_CONNECTIONS_PER_RANK = 2  # the process groups share one, and the watchdog has its own
OTHER_FILES = 128  # the least that a rank needs for libraries, data, logs and its own few sockets
MACOS_MOST_FILES = 10240  # macOS reports no hard limit, but refuses a soft one above this


def raise_open_file_limit(launch: Launch) -> None:
    """Raises the soft limit to the hard one, and refuses a job that would run out of sockets even so.

    Rank 0's node serves the key-value store that every rank connects to.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = max(soft, MACOS_MOST_FILES) if hard == resource.RLIM_INFINITY else hard
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
    needed = OTHER_FILES + STORE_CONNECTIONS_PER_RANK * launch.size
    if 0 <= limit < needed:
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
    if os.environ.get(GLOO_INTERFACE):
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
    import psutil

    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == address for entry in entries):
            return name
    raise UserError(f"no network interface has this node's address {address}; name one in {GLOO_INTERFACE}")
