"""Starting and ending jobs: mpirun, threads and cores, failures and signals."""

import json
import os
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

from harness import (
    MESHC,
    Graph,
    assert_close,
    error_of,
    finish,
    launcher_is_hydra,
    live_processes,
    load_outputs,
    meshc,
    mpirun_words,
    on_model,
    refusal,
    run,
    save_feeds,
    save_model,
    start,
    wait_until,
)
from services import own_listeners
from test_python_api import python

RELAY = """
mesh @a [x=1] devices [0]
mesh @b [x=1] devices [1]
func @main(%table: f32[4], %index: i64[2]) {
  %doubled = cluster @a {
    %d = Add(%table, %table)
    yield %d
  }
  %y = cluster @b {
    %picked = Gather(%doubled, %index)
    yield %picked
  }
  return %y
}
"""
FEEDS = {"table": np.float32([1, 2, 3, 4]), "index": np.array([3, 0])}
EXPECTED = {"y": np.float32([8, 2])}
NEGATE = "func @main(%x: f32[65536]) {\n %y = Neg(%x)\n return %y\n}"
CPUS = os.sched_getaffinity(0)


def physical_cores():
    topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    return len({Path(topology.format(cpu)).read_text() for cpu in CPUS})


def test_the_program_says_how_many_ranks_to_start():
    assert_close(run(RELAY, FEEDS), EXPECTED)
    assert_close(run(RELAY, FEEDS, mpirun=3), EXPECTED)
    assert "2" in refusal(RELAY, FEEDS, n=1)


def test_one_rank_needs_no_mpirun():
    nowhere = {"PATH": "/nonexistent"}
    assert on_model("run", NEGATE, random_inputs=True, env=nowhere).stdout.startswith("y: ")
    assert "cannot start mpirun" in refusal(RELAY, FEEDS, env=nowhere, status=3)


def test_a_job_is_silent_but_for_one_error(tmp_path):
    assert on_model("run", RELAY, FEEDS, n=3).stderr == ""
    missing = on_model("run", RELAY, n=3, status=1)
    assert missing.stderr == "meshc: error: " + error_of(missing)
    assert missing.stderr.count("\n") == 1

    feeds = {**FEEDS, "index": np.array([0, 9])}
    failed = on_model("run", RELAY, feeds, output_dir=tmp_path / "out", status=3)
    assert "rank 1" in error_of(failed)
    assert failed.stderr.count("\n") == 3  # With the line of the program, and a caret.
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("n", [1, 2])
@pytest.mark.parametrize("redirection", [">/dev/full", ">&-"])
def test_results_that_cannot_be_printed_are_a_failure(tmp_path, n, redirection):
    command = [MESHC, "run", save_model(NEGATE, tmp_path), "--random-inputs", "-n", n]
    result = finish(start(["sh", "-c", f'exec "$@" {redirection}', "sh", *command]))
    assert result.returncode == 3
    assert "cannot write to standard output" in error_of(result)


def test_a_reader_that_has_gone_ends_the_job_quietly(tmp_path):
    job = start([MESHC, "run", save_model(NEGATE, tmp_path), "--random-inputs", "-n", 2])
    job.stdout.close()
    result = finish(job)
    assert (result.returncode, result.stderr) == (-signal.SIGPIPE, "")
    wait_until(lambda: not live_processes(job), 10)


def test_errors_under_plain_mpirun_come_once():
    assert "the job has 2" in refusal(RELAY, FEEDS, n=3, mpirun=2)
    assert "--threads" in refusal(RELAY, FEEDS, "--thraeds", mpirun=2, status=2)


def test_a_launcher_that_mpi_does_not_know():
    step = {"SLURM_STEP_ID": "0", "SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "2"}
    alone = {**step, "OMPI_MCA_ess": "singleton", "OMPI_MCA_ess_singleton_isolated": "1"}
    assert "started 2 tasks, but MPI sees 1" in refusal(RELAY, FEEDS, env=alone)


def test_a_batch_script_is_no_launcher():
    assert_close(run(RELAY, FEEDS, env={"SLURM_PROCID": "0", "SLURM_NTASKS": "4"}), EXPECTED)


def slurm_shell(tasks, mpi):
    """The variables in the shell of `srun -n TASKS --mpi=MPI --pty bash`."""
    plugins = {
        "none": {},
        "pmi2": {"PMI_RANK": 0, "PMI_SIZE": tasks, "PMI_FD": 99},
        "pmix": {"PMIX_RANK": 0, "PMIX_NAMESPACE": "slurm.pmix.7.0"},
    }
    step = {"JOB_ID": 7, "JOBID": 7, "STEP_ID": 0, "STEPID": 0, "PROCID": 0, "STEP_NUM_NODES": 1}
    step |= {"NTASKS": tasks, "STEP_NUM_TASKS": tasks, "TASKS_PER_NODE": tasks}
    step |= {"NODELIST": os.uname().nodename, "PTY_PORT": 40000, "TASK_PID": os.getpid()}
    variables = {f"SLURM_{name}": value for name, value in step.items()} | plugins[mpi]
    return {name: str(value) for name, value in variables.items()}


@pytest.mark.parametrize(("tasks", "mpi"), [(1, "none"), (4, "pmi2"), (4, "pmix")])
def test_an_interactive_slurm_shell_is_no_launcher(tasks, mpi):
    env = slurm_shell(tasks, mpi)
    assert_close(run(RELAY, FEEDS, n=2, env=env), EXPECTED)
    assert on_model("run", NEGATE, random_inputs=True, n=1, env=env).stdout.startswith("y: ")


def test_python_starts_ranks_in_such_a_shell_and_they_open_no_port(tmp_path):
    script = (
        f"import sys; sys.path += {sys.path}\n"
        "import meshc, numpy, os, services\n"
        "os.environ.pop('LD_PRELOAD', None)\n"
        "session = meshc.InferenceSession(sys.argv[1], ranks=2)\n"
        "print(session.run(None, {'x': numpy.ones(65536, 'f4')})[0].sum())\n"
        "ranks = [p for p in services.descendants(os.getpid()) if not services.children(p)]\n"
        "print([services.own_listeners(rank) for rank in ranks])"
    )
    words = python("-c", script, save_model(NEGATE, tmp_path))
    result = finish(start(words, slurm_shell(4, "pmi2")))
    assert result.stdout == "-65536.0\n[[], []]\n", result.stderr


@pytest.mark.parametrize("task", ['exec "$@"', '"$@"; exit'])
def test_srun_in_such_a_shell_is_a_launcher(tmp_path, task):
    """Its task is meshc itself, or a script that calls meshc."""
    daemon = shutil.copy("/bin/sh", tmp_path / "slurmstepd")
    words = [daemon, "-c", '"$@"; exit', "-", "sh", "-c", f"export SLURM_TASK_PID=$$; {task}", "-"]
    alone = {"OMPI_MCA_ess": "singleton", "OMPI_MCA_ess_singleton_isolated": "1"}
    env = {name: value for name, value in slurm_shell(4, "none").items() if "JOB" not in name}
    env |= alone
    del env["SLURM_NODELIST"]  # Else Open MPI would look for Slurm itself.
    result = finish(start([*words, MESHC, "run", save_model(NEGATE, tmp_path)], env))
    assert "started 4 tasks, but MPI sees 1" in error_of(result)


def parameter_file(folder, text):
    """The variables under which Open MPI reads `text` as the user's parameter file."""
    if launcher_is_hydra():
        pytest.skip("needs Open MPI")
    (folder / ".openmpi").mkdir()
    (folder / ".openmpi" / "mca-params.conf").write_text(text + "\n")
    return {"HOME": str(folder)}


@pytest.mark.parametrize("place", ["file", "variable", "argument"])
def test_our_variables_join_the_users_list(tmp_path, place):
    env = parameter_file(tmp_path, "mca_base_env_list = PATH;MINE=1" if place == "file" else "")
    env |= {"OMPI_MCA_mca_base_env_list": "PATH;MINE=1"} if place == "variable" else {}
    words = "--mca mca_base_env_list PATH;MINE=1" if place == "argument" else ""
    assert_close(run(RELAY, FEEDS, env=env, mpirun_args=words or None), EXPECTED)
    # With this in place of the program, each rank prints its list.
    words += " sh -c 'echo $MINE $OMPI_MCA_mca_base_env_list'"
    result = on_model("run", RELAY, mpirun_args=words, env={**env, "OMP_STACKSIZE": "9M"})
    mine, names = result.stdout.splitlines()[0].split()
    assert mine == "1" and {"OMP_STACKSIZE", "MESHC_LAUNCHED", "PATH"} <= set(names.split(";"))


def test_a_file_may_forbid_more_ranks_than_slots(tmp_path):
    env = parameter_file(tmp_path, "rmaps_base_no_oversubscribe = 1")
    assert_close(run(RELAY, FEEDS, env=env, mpirun_args="-H localhost:2"), EXPECTED)


@pytest.fixture
def ucx_without_threads(tmp_path):
    """Variables under which UCX says what such a build says."""
    if "pml: ucx" not in finish(start(["sh", "-c", "ompi_info"])).stdout or launcher_is_hydra():
        pytest.skip("needs Open MPI with UCX")
    source = "int ucp_lib_query(int *attributes) { attributes[2] = 1; return 0; }"
    (tmp_path / "ucx.c").write_text(source)
    built = finish(start(["cc", "-shared", "-fPIC", "ucx.c", "-o", "ucx.so"], cwd=tmp_path))
    assert built.returncode == 0, built.stderr
    return ["env", f"LD_PRELOAD={tmp_path}/ucx.so"]


@pytest.mark.unsanitized
def test_ucx_without_threads_is_named_and_can_be_kept(ucx_without_threads):
    def notices(pml, *words):
        env = {"OMPI_MCA_pml": pml, "OMPI_MCA_pml_ucx_tls": "any", "UCX_TLS": "self,sm"}
        env |= {"OMPI_MCA_pml_ucx_devices": "any"}
        as_if_on_two_hosts = ["-np", 2, "env", "OMPI_COMM_WORLD_LOCAL_SIZE=1", *words]
        return on_model("run", RELAY, FEEDS, mpirun=as_if_on_two_hosts, env=env).stderr

    assert "set OMPI_MCA_pml=ucx" in notices("ucx,ob1", *ucx_without_threads)
    assert "a silent rank will go unnoticed" in notices("ucx", *ucx_without_threads)
    assert "meshc: note" not in notices("ucx,ob1")


def test_what_mpirun_is_given(tmp_path):
    fake = tmp_path / "mpirun"
    fake.write_text('#!/bin/sh\nprintf "%s\\n" "$@" "$OMPI_MCA_rmaps_base_oversubscribe"\n')
    fake.chmod(0o755)
    env = {"PATH": tmp_path, "OMPI_MCA_rmaps_base_oversubscribe": "0"}
    options = {"hostfile": fake, "ranks_per_host": 2, "mpirun_args": "--a 'b c' \"$(d)\"\\ e"}
    words = meshc("run", ":", "--output", ":", n=4, env=env, **options).stdout.splitlines()
    per_host = "-ppn" if launcher_is_hydra() else "-N"
    assert words[:6] == ["-np", "4", "-hostfile", str(fake), per_host, "2"]
    program = words.index(str(MESHC))
    assert words[program - 3 : program] == ["--a", "b c", "$(d) e"]
    assert words[program + 1 : program + 4] == ["run", "./:", "--output=:"]
    assert words[-1] == "0"


def test_mpiruns_own_complaint_is_shown(tmp_path):
    result = on_model("run", RELAY, FEEDS, mpirun_args="--bind-to nonsense", status=3)
    assert "nonsense" in result.stderr
    assert "mpirun failed" in error_of(result)
    assert "No such file" in refusal(RELAY, FEEDS, hostfile=tmp_path / "absent")


@pytest.mark.parametrize("login", ["rsh", "ssh"])
def test_mpiruns_warning_of_a_harmless_race_is_not_shown(tmp_path, login):
    """Open MPI 4 says "rsh", and 5 "ssh"."""
    warning = f"[a:7] plm:{login}: Warning: setpgid(8,8) failed in parent with errno=denied(13)"
    fake = tmp_path / "mpirun"
    fake.write_text(f"#!/bin/sh\necho '{warning}' >&2\necho 'no route to b' >&2\nexit 1\n")
    fake.chmod(0o755)
    said = on_model("run", RELAY, FEEDS, n=2, env={"PATH": tmp_path}, status=3).stderr
    assert said.splitlines()[0] == "no route to b"


def test_paths_stay_text(tmp_path):
    folder = tmp_path / "a b;$(c)'\"é"
    folder.mkdir()
    meshc("run", save_model(RELAY, folder), *save_feeds(FEEDS, folder), output_dir=folder / "out")
    assert_close(load_outputs(folder / "out"), EXPECTED)


def threads_of(**options):
    result = on_model("bench", NEGATE, random_inputs=True, iterations=1, json=True, **options)
    return json.loads(result.stdout)["threads"]


def test_default_threads(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    cores = threads_of()
    assert 1 <= cores <= physical_cores()  # Fewer under a cgroup's quota.
    assert threads_of(mpirun=1) == cores
    assert threads_of(mpirun=["-np", 2, "--bind-to", "none"]) == max(cores // 2, 1)
    assert threads_of(mpirun=["-np", 1, "--bind-to", "core"]) == 1
    assert threads_of(env={"OMP_NUM_THREADS": "3,1"}) == 3
    assert threads_of(env={"OMP_NUM_THREADS": "3"}, threads=5) == 5


@pytest.fixture
def endless(tmp_path):
    """Starts a job that never ends by itself. Gives it, and its ranks' pids once they run."""
    (tmp_path / "tmp").mkdir()
    started = []

    def ranks_of(job):
        """The processes that have started OpenMP, which each does last."""
        pids = []
        for pid in live_processes(job):
            try:
                tasks = Path(f"/proc/{pid}/task").glob("*/comm")
                n_threads = [task.read_text() for task in tasks].count("meshc\n")
            except OSError:
                continue
            pids += [pid] if n_threads >= 5 else []
        return pids

    def begin(launcher, n, env=None):
        g = Graph()
        g.output(g.Exp(g.Exp(g.input(np.zeros((n, 1 << 18), np.float32)))))
        options = ["--random-inputs", "--iterations=1000000", "--threads=5", "--split=data"]
        words = [*launcher, MESHC, "bench", save_model(g.model(), tmp_path), "-n", n, *options]
        job = start(words, env={"TMPDIR": tmp_path / "tmp", **(env or {})})
        started.append(job)
        wait_until(lambda: len(ranks_of(job)) == n)
        return job, ranks_of(job)

    yield begin
    for job in started:
        if job.returncode is None:
            job.terminate()
            finish(job)


def cpus_of_threads(pid):
    return {frozenset(os.sched_getaffinity(int(t))) for t in os.listdir(f"/proc/{pid}/task")}


def test_mpiruns_default_binding_is_widened(endless):
    _, (rank,) = endless(mpirun_words("-np", 1), 1)
    assert cpus_of_threads(rank) == {frozenset(CPUS)}


def test_the_users_binding_is_kept(endless):
    _, (rank,) = endless(mpirun_words("-np", 1, "--bind-to", "hwthread"), 1)
    assert [len(cpus) for cpus in cpus_of_threads(rank)] == [1]


@pytest.mark.parametrize("plain", [False, True])
def test_a_binding_in_a_parameter_file_is_kept(endless, tmp_path, plain):
    if "(Open MPI) 4." not in finish(start(["mpirun", "--version"])).stdout:
        pytest.skip("only Open MPI 4 knows this parameter")
    env = parameter_file(tmp_path, "hwloc_base_binding_policy = hwthread:overload-allowed")
    _, ranks = endless(mpirun_words("-np", 1), 1, env) if plain else endless([], 2, env)
    assert {len(cpus) for rank in ranks for cpus in cpus_of_threads(rank)} == {1}


@pytest.mark.parametrize("way", ["meshc", "mpirun", "file"])
def test_ranks_on_one_host_open_no_port_to_others(endless, tmp_path, way):
    env = parameter_file(tmp_path, "btl = self,vader,tcp") if way == "file" else {}
    _, ranks = endless(mpirun_words("-np", 2) if way == "mpirun" else [], 2, env)
    assert [own_listeners(rank) for rank in ranks] == [[], []]


def assert_nothing_left(job, tmp_path):
    wait_until(lambda: not live_processes(job), 10)
    assert os.listdir(tmp_path / "tmp") == []


@pytest.mark.parametrize(
    ("send", "number"), [(os.kill, signal.SIGTERM), (os.killpg, signal.SIGINT)]
)
def test_a_signal_ends_the_job(endless, tmp_path, send, number):
    job, _ = endless(["env", "--default-signal"], 2)
    send(job.pid, number)
    assert finish(job).returncode == -number
    assert_nothing_left(job, tmp_path)


def test_a_killed_rank_ends_the_job(endless, tmp_path):
    job, ranks = endless([], 2)
    os.kill(max(ranks), signal.SIGKILL)
    result = finish(job)
    assert result.returncode == 3
    assert "signal 9" in error_of(result)
    assert_nothing_left(job, tmp_path)


def test_the_ranks_do_not_outlive_a_killed_meshc(endless):
    job, _ = endless([], 2)
    job.kill()
    finish(job)
    wait_until(lambda: not live_processes(job), 10)
