"""Lets the ranks of one pod share a GPU, on a machine that has too few. The tests put this folder on PYTHONPATH.

NCCL refuses two ranks on one GPU of one host. So each rank claims a host of its own, and they talk over loopback.
"""

import os
import sys

if "quartet_server.rank" in sys.orig_argv:
    import torch

    from quartet_server.rank import devices

    take_own_device = devices.take_device

    def take_device(settings, replica, rank):
        if not 0 < torch.cuda.device_count() < settings.data_parallel * settings.tensor_parallel:
            return take_own_device(settings, replica, rank)
        os.environ.update(NCCL_HOSTID=f"rank-{os.getpid()}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        torch.cuda.set_device(0)
        return devices.TakenDevice(torch.device("cuda:0"), is_shared=True)

    devices.take_device = take_device
