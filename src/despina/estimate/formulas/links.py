"""The time of an all-reduce: a latency for each hop, and the bytes through one GPU's link."""

from __future__ import annotations

from math import ceil, log2

from despina.estimate.records import Link, Setup, Timing


def _stage_s(setup: Setup, algorithm: str, link: Link, members: int, size: float) -> float:
    """A ring sends the least, but its hops grow with its members. A double tree has few hops and sends all twice."""
    if members == 1:
        return 0
    hops = 2 * (members - 1) if algorithm == "ring" else 2 * ceil(log2(members))
    sent = 2 * size * (members - 1) / members if algorithm == "ring" else 2 * size
    one_way = link.gb_per_s * 1e9 / 2
    return hops * link.hop_s + sent / (one_way * setup.efficiency.link)


def nodes(setup: Setup) -> int:
    return ceil(setup.tp / setup.gpu.per_node)


def _gpus_in_a_node(setup: Setup) -> int:
    return ceil(setup.tp / nodes(setup))


def network_s(setup: Setup, algorithm: str, size: float) -> float:
    """The stage between nodes, where each GPU carries its share of the bytes."""
    return _stage_s(setup, algorithm, setup.gpu.network, nodes(setup), size / _gpus_in_a_node(setup))


def all_reduce_s(setup: Setup, algorithm: str, size: float) -> float:
    """Within each node, and then between nodes."""
    if setup.tp == 1:
        return 0
    within = _stage_s(setup, algorithm, setup.gpu.link, _gpus_in_a_node(setup), size)
    return setup.efficiency.all_reduce_s + within + network_s(setup, algorithm, size)


def algorithm_for(setup: Setup, size: float) -> str:
    if setup.tp == 1:
        return "none"
    if setup.all_reduce != "auto":
        return setup.all_reduce
    return "tree" if all_reduce_s(setup, "tree", size) < all_reduce_s(setup, "ring", size) else "ring"


def network_share(times: Timing) -> float:
    """Of the time in all-reduces."""
    network = times.prefill.network_s + times.decode.network_s
    return network / (times.prefill.communication_s + times.decode.communication_s) if network else 0


def slowest_link(setup: Setup, times: Timing) -> Link:
    """The one that takes the most time. The network carries only a share of the bytes, so PCIe can be slower."""
    return setup.gpu.network if network_share(times) > 0.5 else setup.gpu.link
