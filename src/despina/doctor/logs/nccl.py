"""Failures of NCCL and of the network below it, as they appear in logs."""

from __future__ import annotations

from despina.doctor.findings import Fix
from despina.doctor.logs.rules import Case, Cause, rule, rules_in
from despina.doctor.remedies import EXAMINE


@rule(
    "nccl-invalid",
    "NCCL",
    r"Unrecognized (?:element|prefix) token \"[^\"]{0,80}\" when parsing",
    r"All entries except the first must have a prefix",
    r"no algorithm/protocol available for function",
)
def _nccl_algorithm(case: Case) -> Cause:
    fix = Fix("Let NCCL choose", [case.pip.unset("NCCL_ALGO"), case.pip.unset("NCCL_PROTO")])
    return Cause("NCCL_ALGO or NCCL_PROTO is misspelt, or leaves a collective with no algorithm", [fix])


@rule(
    "nccl-interface",
    "NCCL",
    r"Bootstrap : no socket interface found",
    r"NET/Socket : (?:No usable listening|no) interface found",
    r"Socket creation failed : Address family not supported",
)
def _nccl_interface(case: Case) -> Cause:
    fix = Fix("Let NCCL choose, or name one that `ip -brief address` shows", [case.pip.unset("NCCL_SOCKET_IFNAME")])
    network = Fix("A container needs a network, even on one node", ["docker run --network=host ..."])
    return Cause("NCCL found no network interface; usually NCCL_SOCKET_IFNAME matches none", [fix, network])


@rule(
    "nccl-shared-memory",
    "NCCL",
    r"(?:shared memory segment|failed to extend) (?:/dev/shm/)?nccl|posix_fallocate failed",
)
def _nccl_shared_memory(case: Case) -> Cause:
    return Cause("/dev/shm is too small for NCCL", [Fix("Give the container more", ["docker run --shm-size=1g ..."])])


@rule("nccl-duplicate-gpu", "NCCL", r"Duplicate GPU detected", r"Multiple [Rr]anks are using the same GPU")
def _nccl_duplicate_gpu(case: Case) -> Cause:
    fix = Fix(
        "Call torch.cuda.set_device(LOCAL_RANK) first, and start one rank a GPU",
        ["torchrun --nproc-per-node gpu YOUR_SCRIPT.py"],
    )
    return Cause("Two ranks use the same GPU", [fix])


@rule(
    "nccl-topology",
    "NCCL",
    r"Attribute \w+ of node \w+ not found",
    r"XML (?:Parse(?: error)? :|Mismatch :|(?:Graph|Topology) has wrong version|Import Channel :)",
    r"Could not open XML graph file",
)
def _nccl_topology(case: Case) -> Cause:
    fix = Fix(
        "Let NCCL detect it. Cloud images also set these in /etc/nccl.conf, or through a network plugin",
        [case.pip.unset("NCCL_TOPO_FILE"), case.pip.unset("NCCL_GRAPH_FILE")],
    )
    return Cause("NCCL was given a topology file that is malformed, or is for another machine", [fix])


@rule(
    "nccl-nvls",
    "NCCL",
    r"nvls\.cc:\d+ (?:\(\w+\) )?NCCL WARN Cuda failure(?!(?: \d+)? 'out of memory)",
    r"Failed to bind NVLink SHARP",
)
def _nccl_nvls(case: Case) -> Cause:
    why = "Usually the fabric manager was restarted while the GPUs were in use."
    fixes = [Fix("Reboot the node"), Fix("Or do without it", [case.pip.export("NCCL_NVLS_ENABLE", "0")])]
    return Cause("NCCL cannot set up NVLink SHARP, the reduction inside NVSwitch", fixes, why)


@rule(
    "nccl-locked-memory",
    "NCCL",
    r"Call to ibv_(?:reg_mr|create_(?:cq|qp))\w* failed(?! with error (?!Cannot allocate memory))",
)
def _nccl_locked_memory(case: Case) -> Cause:
    why = "Usually the limit on locked memory is too low. What counts is `ulimit -l` inside the job."
    fixes = [
        Fix("Raise `memlock` in /etc/security/limits.conf, log in again, and lift the limit", ["ulimit -l unlimited"]),
        Fix("In a container", ["docker run --ulimit memlock=-1 ..."]),
    ]
    return Cause("NCCL cannot pin memory for InfiniBand", fixes, why)


@rule(
    "nccl-infiniband",
    "NCCL",
    r"Call to ibv_modify_qp failed",
    r"NET/IB ?: Got completion (?:from peer|with error)",
    unless=("nccl-locked-memory",),
)
def _nccl_infiniband(case: Case) -> Cause:
    why = "NCCL may have paired ports that are not cabled or routed to each other, or a peer may have died."
    fixes = [
        Fix("Test the ports with `ib_write_bw`, and name those that work", [case.pip.export("NCCL_IB_HCA", "PORTS")]),
        Fix("Or use TCP, which is much slower", [case.pip.export("NCCL_IB_DISABLE", "1")]),
    ]
    return Cause("A transfer or a connection over InfiniBand or RoCE failed", fixes, why)


@rule(
    "nccl-unreachable",
    "NCCL",
    r"WARN (?:\w+ ?: )?(?:[Cc]onnect to \S+|Call to connect) (?:failed|returned)",
    r"No interface found in the same subnet as remote address",
    unless=("nccl-interface",),
)
def _nccl_unreachable(case: Case) -> Cause:
    why = "NCCL chose an interface that the other nodes cannot reach, a firewall is between them, or that rank died."
    fixes = [
        Fix("Name the interface that joins the nodes", [case.pip.export("NCCL_SOCKET_IFNAME", "INTERFACE")]),
        Fix(
            "Allow every TCP port between them. A container needs the host's network", ["docker run --network=host ..."]
        ),
    ]
    return Cause("A rank cannot connect to another", fixes, why)


@rule(
    "nccl-mismatch",
    "NCCL",
    r"[Mm]essage truncated ?: rece\w+ \d+ bytes instead of",
    r"collective mismatch error|Detected mismatch between collectives",
    r"Mismatched NCCL version|Mismatch in rank count|wrong magic",
)
def _nccl_mismatch(case: Case) -> Cause:
    fix = Fix("Give every node the same NCCL and the same NCCL_ variables, and every rank the same calls and sizes")
    return Cause("The ranks disagree: on NCCL's version, its settings, or a collective's size", [fix])


@rule(
    "nccl-peer-access",
    "NCCL",
    r"peer access is not supported between|peer mapping resources exhausted",
    r"failed to (?:open CUDA IPC handle|peer with)",
    r"p2p\.cc:\d+ (?:\(\w+\) )?NCCL WARN Cuda failure(?!(?: \d+)? 'out of memory)",
)
def _nccl_peer_access(case: Case) -> Cause:
    why = "The GPUs have no working peer-to-peer path, or the ranks' containers do not share devices and IPC."
    fix = Fix("Go through shared memory instead", [case.pip.export("NCCL_P2P_DISABLE", "1")])
    return Cause("One GPU cannot map another's memory", [fix], why)


@rule("nccl-invalid", "NCCL", r"[Ee]rror: network (?P<name>\w+(?: \w+)?) not found")
def _nccl_network_absent(case: Case) -> Cause:
    fix = Fix("Install that plugin and pass its devices to the container, or do without", [case.pip.unset("NCCL_NET")])
    return Cause(f"NCCL_NET asks for {case('name')}, which did not load", [fix])


@rule("nccl-topology", "NCCL", r"Could not find real path of /sys/|Could not find a path for pattern")
def _nccl_no_sysfs(case: Case) -> Cause:
    fix = Fix("Mount /sys in the container. In WSL or a virtual machine, upgrade NCCL")
    return Cause("NCCL cannot read the machine's PCI topology", [fix])


@rule("nccl-nvml", "NCCL", r"NCCL WARN (?:nvml\w+\(?\)? failed|Failed to open libnvidia-ml)", unless=("driver-",))
def _nccl_nvml(case: Case) -> Cause:
    fix = Fix("Mend the driver or the container until this works, for every GPU", ["nvidia-smi"])
    return Cause("NCCL cannot ask the driver's NVML about the GPUs", [fix])


@rule(
    "nccl-unreachable",
    "PyTorch",
    r"client socket has (?:timed out|failed to connect)(?!.{0,200}errno: 97)",
    r"Timed out after \d+ seconds waiting for clients",
    r"Gloo connectFullMesh failed|Unable to find address for: ",
    unless=("port-in-use",),
)
def _no_rendezvous(case: Case) -> Cause:
    fix = Fix("Check MASTER_ADDR, its port, the number of ranks and the firewall, and set GLOO_SOCKET_IFNAME")
    return Cause("The ranks cannot reach each other at the address where they meet", [fix])


@rule("nccl-absent", "NCCL", r"Distributed package doesn't have NCCL built in")
def _nccl_absent(case: Case) -> Cause:
    fix = Fix('Pass backend="gloo" to init_process_group, or use a CUDA build of PyTorch on Linux')
    return Cause("This PyTorch has no NCCL, as on Windows, on macOS and in CPU-only builds", [fix])


@rule("port-in-use", "PyTorch", r"server socket has failed to (?:listen|bind).{0,300}?(?i:address already in use)")
def _port_in_use(case: Case) -> Cause:
    fix = Fix("Stop that job, or choose another port", ["torchrun --master-port PORT YOUR_SCRIPT.py"])
    return Cause("Another job holds the port at which the ranks meet", [fix])


@rule(
    "nccl-timeout",
    "NCCL",
    r"Watchdog caught collective operation timeout",
    r"retrieving ncclUniqueId from .{0,120}?got error: (?:Socket Timeout|wait timeout)",
    unless=("nccl-", "out-of-memory", "illegal-access", "device-assert", "gpu-fault"),
)
def _nccl_timeout(case: Case) -> Cause:
    why = "Usually a rank never made the call: it died, was busy saving or loading, or took another branch."
    fixes = [
        Fix(
            "Read the log of the rank that did not time out. If it was only slow, raise init_process_group's `timeout`"
        ),
        Fix(
            "Have PyTorch check that the ranks make the same calls",
            [case.pip.export("TORCH_DISTRIBUTED_DEBUG", "DETAIL")],
        ),
        Fix(
            "If the very first collective hangs, see whether peer-to-peer copies are at fault",
            [case.pip.export("NCCL_P2P_DISABLE", "1")],
        ),
    ]
    return Cause("A collective waited for a rank until it timed out", fixes, why)


@rule(
    "nccl-peer-died",
    "NCCL",
    r"Connection closed by remote peer|remote process exit(?:ed|ing)|NCCL WARN .{0,60}?Connection reset by peer",
    unless=("nccl-", "out-of-memory", "illegal-access", "device-assert", "gpu-fault"),
)
def _nccl_peer_died(case: Case) -> Cause:
    fix = Fix("Read the log of the rank that ended first, and show the doctor that")
    return Cause("Another rank ended, or its connection broke", [fix], "This rank only noticed.")


@rule(
    "nccl-failed",
    "NCCL",
    r"NCCL[ _](?i:error|failure)\b.{0,200}?(?P<status>unhandled system|unhandled cuda|internal) error",
    r"NCCL[ _](?i:error|failure)\b.{0,200}?invalid usage",
    unless=("nccl-", "out-of-memory", "illegal-access", "device-assert", "gpu-fault", "driver-", "no-kernel-image"),
)
def _status_only(case: Case) -> Cause:
    reason = Fix("Have NCCL give its reason, and show the doctor that log", [case.pip.export("NCCL_DEBUG", "WARN")])
    upgrade = Fix("Upgrade PyTorch, and NCCL with it", [case.pip.install("--upgrade", "torch")])
    container = Fix("In a container", ["docker run --shm-size=1g --network=host ..."])
    title, usually, fixes = {
        "unhandled system": ("A system call failed", "too little /dev/shm, or the wrong interface", [container]),
        "unhandled cuda": ("A CUDA call failed", "full memory, an earlier kernel, or an old NCCL or driver", [upgrade]),
        "internal": ("A check failed", "the wrong interface, or a bug in that release", [upgrade]),
        "": ("A call was refused", "two ranks on one GPU, or a wrong NCCL_ variable", [EXAMINE]),
    }[case("status")]
    evidence = case.log.quotes(r"Last error: \S+", r"NCCL WARN")
    return Cause(
        f"{title} inside NCCL", [reason, *fixes], f"The status does not say why. Usually: {usually}.", evidence
    )


RULES = rules_in(globals())
