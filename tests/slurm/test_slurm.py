"""Jobs under a real Slurm: srun, the batch script, interactive shells, faults and the time limit."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from shardwise.launch.mpiexec import find_mpiexec
from tests.examples.test_language_command import write_tiny_model
from tests.launch.jobs import PATIENCE_SECONDS, SHARDWISE, eventually, run, with_shardwise

JOB = Path(__file__).with_name("job.py")
PYTHON_JOB = [sys.executable, JOB]
MPI = "--mpi=pmix" if find_mpiexec().is_open_mpi else "--mpi=pmi2"
SRUN = ["srun", "-n", 2, MPI]
BOTH = ["0 of 2", "1 of 2"]


@pytest.fixture(autouse=True)
def own_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def finished_ranks(output):
    return sorted(re.findall(r"rank (\d of \d) has 6.0", output))


def batch_script(*arguments):
    status, script = run([*SHARDWISE, "run", "--slurm", "-n", 2, *arguments])
    assert status == 0, script
    return script


def submit(script, name):
    Path(f"{name}.sh").write_text(script)
    return run(["sbatch", "--parsable", f"--output={name}.log", f"{name}.sh"])[1].strip()


def run_batch(script):
    return state_at_end(submit(script, "job")), Path("job.log").read_text()


def state_at_end(job):
    def state():
        return run(["squeue", "--noheader", "--states=all", "--format=%T", "--jobs", job])[1].strip()

    eventually(lambda: state() not in ("PENDING", "RUNNING", "COMPLETING"))
    return state()


def line(words):
    return shlex.join(map(str, words))


def in_terminal(words):
    return ["timeout", str(PATIENCE_SECONDS), "script", "--quiet", "--command", line(words), "/dev/null"]


def typed_into(shell, *commands):
    """The output of commands that are typed at the prompt of the bash that `shell` starts."""
    words = in_terminal([*shell, "env", "PS1=\\u types\\n", "HISTFILE=/dev/null", "bash", "--norc"])
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as terminal:
        assert any("root types" in said for said in terminal.stdout)
        print(*map(line, commands), "exit", sep="; ", file=terminal.stdin, flush=True)
        return terminal.stdout.read()


def test_srun():
    status, output = run([*SRUN, *PYTHON_JOB])
    assert (status, finished_ranks(output)) == (0, BOTH), output


def test_srun_without_an_mpi_plugin_names_the_option():
    status, output = run(["srun", "-n", 2, "--mpi=none", *PYTHON_JOB])
    assert status != 0
    assert "--mpi=pmi" in output


def test_the_batch_script():
    state, output = run_batch(batch_script("--threads", 2, "--rank0-stdout", JOB))
    assert (state, finished_ranks(output)) == ("COMPLETED", ["0 of 2"]), output
    assert "rank 1 complains" in output


def test_the_batch_script_fails_when_a_rank_is_killed():
    state, output = run_batch(batch_script("--output-dir", "logs", JOB, "is killed"))
    assert state in ("FAILED", "CANCELLED")
    assert "task 1: Killed" in output
    assert Path("logs/rank1.log").exists()


def test_commands_in_a_batch_script_of_ones_own():
    commands = map(line, (PYTHON_JOB, with_shardwise(2, JOB)))
    state, output = run_batch("\n".join(["#!/bin/sh -e", "#SBATCH --ntasks=2", *commands]))
    assert (state, finished_ranks(output)) == ("COMPLETED", ["0 of 1", *BOTH]), output


@pytest.mark.parametrize(
    "shell",
    [
        "srun -n 1 -c 2 --pty",
        "srun -n 2 --pty",
        f"srun -n 2 {MPI} --pty",
        "salloc -n 2 srun --interactive --pty",
    ],
)
def test_an_interactive_shell_runs_one_rank_or_a_job(shell):
    output = typed_into(shell.split(), PYTHON_JOB, with_shardwise(2, JOB))
    assert finished_ranks(output) == ["0 of 1", *BOTH], output


def test_srun_in_an_interactive_shell():
    output = typed_into(["srun", "-n", 2, "--pty"], [*SRUN, "--overlap", *PYTHON_JOB])
    assert finished_ranks(output) == BOTH, output


def test_a_program_that_srun_gives_a_terminal_is_a_rank():
    assert "0 of 2" in finished_ranks(run(in_terminal([*SRUN, "--pty", *PYTHON_JOB]))[1])


@pytest.mark.parametrize("fault", ["raises before start", "raises"])
def test_an_exception_on_one_rank_ends_the_job(fault):
    status, output = run([*SRUN, *PYTHON_JOB, fault])
    assert status != 0
    assert "rank 1 failed" in output and "ValueError: no such data" in output


def test_the_timeout_covers_the_start_of_mpi():
    status, output = run([*SRUN, *PYTHON_JOB, "exits before import"], SHARDWISE_TIMEOUT="1")
    assert status != 0
    assert "timeout: rank 0 waited 1 s for the other ranks to start MPI" in output


def test_fine_tuning_saves_at_the_time_limit_and_resumes(tmp_path):
    """Under the batch script and under `shardwise run` at once: Slurm checks limits only every 30 seconds."""
    write_tiny_model(tmp_path)

    def command(name, steps):
        options = f"--length 6 --save-every 1000000 --steps {steps} --checkpoint {name}"
        return [
            "-m",
            "shardwise.examples.gpt2",
            "finetune",
            "text.txt",
            "--model",
            tmp_path,
            *options.split(),
        ]

    scripts = {
        "srun": batch_script(*command("srun", 10**9)),
        "mpiexec": f"#!/bin/sh\n#SBATCH --ntasks=2\n{line(with_shardwise(2, *command('mpiexec', 10**9)))}\n",
    }
    jobs = {name: submit(script, name) for name, script in scripts.items()}
    for name, job in jobs.items():
        eventually(lambda log=Path(f"{name}.log"): log.exists() and "step     2" in log.read_text())
        assert run(["scontrol", "update", f"JobId={job}", "EndTime=now"]) == (0, "")
    for name, job in jobs.items():
        assert state_at_end(job) == "TIMEOUT"
        log = Path(f"{name}.log").read_text()
        saved = re.search(r"got SIGTERM, and saved step (\d+)", log)
        assert saved, log[-2000:]
        step = int(saved[1])
        status, output = run([*SRUN, sys.executable, *command(name, step + 1)])
        assert status == 0
        assert re.search(rf"resuming from step {step} .*step +{step + 1}  loss", output, re.S)
