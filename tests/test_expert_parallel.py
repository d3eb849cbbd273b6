"""The example of expert parallelism, on two gloo ranks that meet through a file and talk over loopback."""

import os
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
RANK = """
import datetime, runpy, sys, torch, torch.distributed as dist
example = runpy.run_path("examples/expert_parallel.py")
timeout = datetime.timedelta(seconds=200)
dist.init_process_group("gloo", init_method=sys.argv[1], rank=int(sys.argv[2]), world_size=2, timeout=timeout)
print(example["compare_with_one_process"]("cpu", torch.float64))
dist.destroy_process_group()
"""


def test_two_ranks_agree_with_one_process(tmp_path):
    loopback = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-c", RANK, (tmp_path / "store").as_uri()]
    ranks = [
        subprocess.Popen([*command, rank], cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True)
        for rank in "01"
    ]
    try:
        printed = [rank.communicate(timeout=300)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0]
    assert all(float(difference) < 1e-13 for difference in printed)
