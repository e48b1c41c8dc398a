"""A job across two hosts that share nothing but a TCP link."""

import re
import shutil
from pathlib import Path

import pytest

from tests.launch.jobs import SHARDWISE, run

pytestmark = pytest.mark.slow

# Everything inside ends with the first process, and has no route to this machine's own network.
ISOLATED = ["unshare", "--map-root-user", "--net", "--uts", "--pid", "--kill-child", "--mount-proc"]

PROGRAM = """
import subprocess
import numpy as np, shardwise as sw
from shardwise.comm.world import world

mesh = sw.init_mesh()
whole = np.arange(301.0 * 403).reshape(301, 403) % 7
x = sw.shard_tensor(whole, mesh, [sw.Shard(0)])
sw.testing.assert_close(x.reshard([sw.Shard(1)]), whole)
sw.testing.assert_close(x.T @ x, whole.T @ whole)
neighbours = world().comm.allgather(world().local_size)
sw.configure(timeout=2)
if sw.rank() == 0:
    print("right values; ranks a host:", neighbours)
    subprocess.run(["ip", "link", "set", "cable0", "down"], check=True)
while True:
    x.numpy()
"""


def run_on_two_hosts(folder, *program, **variables):
    if missing := [tool for tool in ("unshare", "nsenter", "ip", "hostname") if not shutil.which(tool)]:
        pytest.skip(f"needs {', '.join(missing)}")
    job = [*SHARDWISE, "run", "--hosts", "10.77.0.1:2,10.77.0.2:1", *program]
    status, output = run(
        [*ISOLATED, "sh", Path(__file__).with_name("two_hosts.sh"), *job], folder, **variables
    )
    if "both hosts are up" not in output:
        pytest.skip(f"lacks the privilege to make network namespaces: {output}")
    return status, output


def test_all_hosts_get_the_environment_but_keep_the_gpus_that_a_scheduler_gave_them(tmp_path):
    names = [
        "CUPY_TF32",
        "CUDA_HOME",
        "UCX_A",
        "HF_HOME",
        "LD_LIBRARY_PATH",
        "MY_RATE",
        "CUDA_VISIBLE_DEVICES",
    ]
    # Open MPI puts its own folder before the library path.
    program = "import os, sys; sys.stdout.write(str([os.environ[n].split(':')[-1] for n in sys.argv[1:]]))"
    (tmp_path / "job.py").write_text(program)
    status, output = run_on_two_hosts(tmp_path, "job.py", *names, PBS_JOBID="1", **dict.fromkeys(names, "1"))
    assert status == 0, output
    assert (output.count(str(["1"] * 7)), output.count(str(["1"] * 6 + ["own"]))) == (2, 1), output


def test_right_values_and_then_a_named_failure_when_the_link_is_cut(tmp_path):
    (tmp_path / "job.py").write_text(PROGRAM)
    status, output = run_on_two_hosts(tmp_path, "job.py")
    assert "right values; ranks a host: [2, 2, 1]" in output
    assert re.search(r"timeout: rank [01] waited 2 s", output)
    assert re.search(r"rank 2 .* cut off", output)
    assert status != 0
