"""`shardwise run`, its Slurm script, and `shardwise doctor`."""

import json
import os
import re
import shlex
import sys

import pytest

from shardwise.comm.environment import THREAD_VARIABLES, usable_cores
from shardwise.errors import ArgumentError
from shardwise.launch import cli
from shardwise.launch.hosts import parse_hosts, read_hostfile
from shardwise.launch.mpiexec import Mpiexec
from tests.launch.jobs import SHARDWISE, run, with_mpiexec, with_shardwise

AWKWARD = ["two words", ":", "-n", "$(touch made)", "it's", "{rank}", "", "a\nb", "--help"]
ECHO = "import json, os, sys; print(json.dumps([sys.argv[1:], os.environ.get('OMP_NUM_THREADS')]))"


@pytest.fixture(autouse=True)
def own_environment(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if k not in THREAD_VARIABLES})
    monkeypatch.setattr(cli, "read_environment", lambda: None)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "echo.py").write_text(ECHO)


def test_ranks_get_their_arguments_their_threads_and_a_file_each(tmp_path):
    assert run(with_shardwise(2, "--output-dir", "the $logs", "echo.py", *AWKWARD)) == (0, "")
    for rank in range(2):
        said = json.loads((tmp_path / "the $logs" / f"rank{rank}.log").read_text())
        assert said == [AWKWARD, str(max(1, len(usable_cores()) // 2))]
    assert not (tmp_path / "made").exists()


@pytest.mark.slow
def test_a_module_on_listed_hosts_with_tagged_output():
    words = ["run", "--hosts", "localhost:2", "--threads", "3", "--tag-output", "-m", "echo", "-x"]
    status, output = run([*SHARDWISE, *words], PYTHONUNBUFFERED="")
    assert status == 0
    assert sorted(re.findall(r'(\d)\]\S* \[\["-x"\], "3"\]', output)) == ["0", "1"]


def test_only_rank_0s_standard_output_but_all_errors(tmp_path):
    program = "import os, shardwise as sw\nfor fd in 1, 2: os.write(fd, f'{sw.rank()}>{fd} '.encode())"
    (tmp_path / "both.py").write_text(program)
    status, output = run(with_shardwise(2, "--rank0-stdout", "both.py"))
    assert (status, sorted(output.split())) == (0, ["0>1", "0>2", "1>2"])


def test_plain_mpiexec_shares_the_threads_too():
    program = (
        "import shardwise as sw, threadpoolctl as t; sw.init(); print(t.threadpool_info()[0]['num_threads'])"
    )
    status, output = run(with_mpiexec(2, "-c", program), PYTHONUNBUFFERED="")
    assert (status, output.split()) == (0, [str(max(1, len(usable_cores()) // 2))] * 2)


def test_each_mpi_gets_its_own_spelling():
    given = {"hosts": {"a": 2, "b": 1}, "options": ["--bind-to", "core"]}
    mpich = Mpiexec("mpiexec", "HYDRA build details").command(3, ["prog"], **given)
    assert shlex.join(mpich) == "mpiexec -n 3 -hosts a:2,b:1 --bind-to core prog"
    os.environ["SHARDWISE_STRICT"] = "1"
    open_mpi = shlex.join(Mpiexec("mpiexec", "mpiexec (Open MPI) 5.0").command(3, ["prog"], **given))
    assert open_mpi.startswith("mpiexec -n 3 --host a:2,b:1 --oversubscribe -x ")
    assert "-x SHARDWISE_STRICT" in open_mpi
    assert open_mpi.count("--bind-to") == 1


@pytest.mark.parametrize(
    ("entries", "ranks", "slots"),
    [
        (["a", "b", "c"], 7, {"a": 3, "b": 2, "c": 2}),
        (["a", "b"], 1, {"a": 1}),
        (["a", "a", "b"], 3, {"a": 2, "b": 1}),
        (["a:4", " b slots=2 "], None, {"a": 4, "b": 2}),
    ],
)
def test_hosts(entries, ranks, slots):
    assert parse_hosts(entries, ranks) == slots


def test_a_host_file_saved_on_windows(tmp_path):
    (tmp_path / "hosts").write_bytes(b"\xef\xbb\xbfa:2 # first\r\n\r\n# spare\r\nb slots=3\r\n")
    assert parse_hosts(read_hostfile("hosts"), None) == {"a": 2, "b": 3}
    (tmp_path / "hosts").write_text("a:2", encoding="utf-16")
    with pytest.raises(ArgumentError, match="UTF-8"):
        read_hostfile("hosts")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "name a program"),
        ("missing.py", "no file missing.py"),
        ("--hosts=-oProxyCommand=x echo.py", "is not a host"),
        ("--hosts localhost:0 echo.py", "is not a host"),
        ("--hosts , echo.py", "hosts is empty"),
        ("--hostfile missing echo.py", "cannot read the host file"),
        ("--mpiexec no-such-launcher echo.py", "no-such-launcher is not a program"),
        ("--output-dir echo.py echo.py", "cannot make the output folder"),
        ("--sbatch=--nodes=2 echo.py", "--slurm"),
        ("--slurm echo.py", "needs -n"),
        ("--slurm -n 2 '--sbatch=--comment=a\nrm x' echo.py", "one line"),
    ],
)
def test_bad_arguments(capsys, arguments, message):
    assert cli.main(["run", *shlex.split(arguments)]) == 2
    assert message in capsys.readouterr().err


def test_the_slurm_script_hands_srun_the_arguments_as_they_are(capsys, tmp_path):
    options = ["--slurm", "-n", "8", "--threads", "4", "--sbatch=--nodes=2", "--sbatch=--comment=a b"]
    assert cli.main(["run", *options, "my\n$(job).py", *AWKWARD]) == 0
    script = capsys.readouterr().out
    assert re.findall(r"^#SBATCH (.*)", script, re.M) == [
        "--job-name=my___job_",
        "--ntasks=8",
        "--cpus-per-task=4",
        "--nodes=2",
        "--comment='a b'",
    ]
    (tmp_path / "job.sh").write_text(script)
    (tmp_path / "srun").write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} echo.py "$@"\n')
    (tmp_path / "srun").chmod(0o755)
    status, output = run(["bash", tmp_path / "job.sh"], "/", PATH=f"{tmp_path}:{os.environ['PATH']}")
    words, threads = json.loads(output)
    assert (status, threads) == (0, "4")
    assert words[words.index(sys.executable) :] == [sys.executable, "--", "my\n$(job).py", *AWKWARD]
    assert not (tmp_path / "made").exists()


def test_doctor():
    status, output = run([*SHARDWISE, "doctor"])
    assert status == 0, output
    for fact in (
        "MPI library: +(MPICH|Open MPI)",
        "launcher: +/",
        "GPU",
        "threads a rank",
        "passed on 2 ranks",
    ):
        assert re.search(fact, output)


@pytest.mark.slow
def test_doctor_says_how_to_get_mpi():
    status, output = run([*SHARDWISE, "doctor"], MPI4PY_LIBMPI="/nowhere/libmpi.so")
    assert status != 0
    assert "pip install mpich" in output
