"""Lets ranks on one host use NCCL, even on one GPU."""

import torch


def socket_environment(rank: int, interface: str = "lo") -> dict[str, str]:
    """Makes NCCL take each rank for a host of its own, so it uses sockets and shares a GPU."""
    return {
        "NCCL_HOSTID": f"rank{rank}",
        "NCCL_SOCKET_IFNAME": interface,
        "NCCL_IB_DISABLE": "1",
        "NCCL_P2P_DISABLE": "1",
        "NCCL_SHM_DISABLE": "1",
        "NCCL_NVLS_ENABLE": "0",
        "NCCL_NET": "Socket",
    }


def select_device(kind: str, local_rank: int) -> torch.device:
    if kind == "cpu":
        return torch.device("cpu")
    if torch.accelerator.device_count() == 0:
        raise SystemExit(f"--device {kind}: torch {torch.__version__} sees no such device")
    index = local_rank % torch.accelerator.device_count()
    torch.accelerator.set_device_index(index)
    return torch.device(kind, index)
