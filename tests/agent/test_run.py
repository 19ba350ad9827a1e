"""`gpuslice run` and `gpuslice agent --standalone`, as a user meets them."""

import os
import resource
import signal
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from gpuslice.agent import processes
from gpuslice.api.errors import BadInput
from gpuslice.cli import agent, run
from tests.shim.machine import GIB, GPUS, GPUSLICE, PUPPET, Machine, Puppet, eventually, refused

ALL = GPUS[0].profile.memory - GPUS[0].profile.reserved


def finish(machine, *arguments, **options):
    return subprocess.run(machine.run_command(*arguments), capture_output=True, text=True, **options)


def started(machine, *arguments):
    program = Puppet(machine.start(machine.run_command(*arguments, "--", *PUPPET)))
    program("start()")
    return program


def test_the_commands_status_output_and_own_preload_are_its_own(machine):
    script = 'echo "$LD_PRELOAD"; yes | head -1; exit 7'
    done = finish(machine, "--", "sh", "-c", script, env=os.environ | {"LD_PRELOAD": "libm.so.6"})
    assert (done.returncode, done.stderr) == (7, "")  # `yes` dies quietly only if SIGPIPE is not ignored.
    assert done.stdout.startswith("libm.so.6:")


def test_a_signal_reaches_the_command_and_the_slice_ends_with_it(machine):
    program = started(machine, "--memory", "2Gi", "--compute", "20", "--limit", "50")
    (use,) = machine.status().slices
    assert (use.slice.memory, use.slice.compute, use.slice.limit, use.pids) == (
        2 * GIB,
        20,
        50,
        (program.pid,),
    )
    program.process.terminate()
    assert program.process.wait() == -signal.SIGTERM
    assert machine.status().slices == ()


def test_a_missing_command_is_status_127(machine):
    done = finish(machine, "--", "no-such-command")
    assert done.returncode == 127 and "no-such-command" in done.stderr


@pytest.mark.parametrize(
    "how",
    [
        'os.execvp("env", ["env", "-i", *command])',
        "subprocess.run(command, env={})",
        'subprocess.run(command, env={"LD_PRELOAD": "libm.so.6"})',
        "os.environ.clear(); os.system(shlex.join(command))",
        "os.waitpid(os.posix_spawn(command[0], command, {}), 0)",
    ],
)
def test_the_limit_survives_an_empty_environment(machine, how):
    code = f"import os, shlex, subprocess; command = {list(PUPPET)!r}; {how}"
    process = machine.start(machine.run_command("--memory", "1Gi", "--", sys.executable, "-c", code))
    assert Puppet(process)("start()\nmemory()[1]") == GIB


def orphaned(machine, how):
    """The launcher, which has ended, and the job that it left, which has not yet used the GPU."""
    code = f"import os, shlex, subprocess; command = {list(PUPPET)!r}\n{how}"
    launcher = machine.start(machine.run_command("--memory", "1Gi", "--", sys.executable, "-c", code))
    owner = processes.identify(launcher.pid)
    assert launcher.wait() == 0
    return owner, Puppet(launcher)


@pytest.mark.parametrize(
    "how",
    [
        "os.fork() or os.setsid() or os.fork() or os.execv(command[0], command)",
        "subprocess.Popen(command, close_fds=True, start_new_session=True)",
        'os.system(f"exec 3<&0; env -i {shlex.join(command)} <&3 &")',
    ],
)
def test_a_job_left_in_the_background_keeps_the_slice_until_it_ends(machine, how):
    owner, job = orphaned(machine, how)
    assert len(machine.status().slices) == 1
    pid = job("os.getpid()")
    assert processes.descends_from(pid, owner) and not processes.descends_from(os.getpid(), owner)
    assert job("start()\nmemory()[1]") == GIB
    job.process.stdin.close()
    eventually(lambda: not machine.status().slices)


def test_a_job_is_found_though_its_parent_ended_after_the_processes_were_listed(machine, monkeypatch):
    owner, _ = orphaned(machine, "subprocess.Popen(command)")
    listings = [[str(owner.pid)], os.listdir("/proc")]  # noqa: PTH208
    with monkeypatch.context() as patch:
        patch.setattr(os, "listdir", lambda _: listings.pop(0))
        assert processes.has_descendants(owner)


def test_one_commands_job_does_not_keep_anothers_slice(machine):
    owner, _ = orphaned(machine, "subprocess.Popen(command)")
    assert finish(machine, "--memory", "2Gi", "--", "true").returncode == 0
    assert [use.slice.id.split("-")[1] for use in machine.status().slices] == [str(owner.pid)]


@pytest.mark.slow
def test_a_job_left_in_the_background_keeps_the_slice_across_a_restart(own_machine):
    _, job = orphaned(own_machine, "subprocess.Popen(command)")
    own_machine.kill_agent()
    own_machine.start_agent()
    assert len(own_machine.status().slices) == 1
    assert job("start()\nmemory()[1]") == GIB


def test_a_command_that_cannot_be_marked_runs_with_a_warning(machine):
    done = finish(
        machine, "--", "true", preexec_fn=lambda: resource.setrlimit(processes.RLIMIT_LOCKS, (100, 100))
    )
    assert done.returncode == 0 and "ulimit -Hx" in done.stderr


def test_a_command_that_picks_another_gpu_for_itself_is_refused_it(machine, capfd):
    program = Puppet(machine.start(machine.run_command("--memory", "1Gi", "--gpu", "1", "--", *PUPPET)))
    with refused(46):
        program('os.environ["CUDA_VISIBLE_DEVICES"] = "0,1"\nstart(0)')
    assert "no slice of CUDA device 0" in capfd.readouterr().err
    assert program("start(1)\nmemory()[1]") == GIB


def test_slices_are_packed_tightly_and_never_overbooked(machine):
    machine.add(40 * GIB, compute=60, gpu=1)
    assert (
        started(machine, "--memory", "1Gi", "--compute", "30")('os.environ["CUDA_VISIBLE_DEVICES"]')
        == GPUS[1].uuid
    )
    assert started(machine)("memory()[1]") == ALL
    done = finish(machine, "--memory", "1Gi", "--compute", "11", "--", "true")
    assert done.returncode == 1 and "GPU 1 has" in done.stderr and "compute 10 left" in done.stderr


def test_a_command_can_span_gpus_and_gets_all_of_them_or_none(machine):
    both = "--memory", "1Gi", "--compute", "60", "--gpu", "0", "--gpu", GPUS[1].uuid
    blocker = started(machine, "--memory", "1Gi", "--compute", "60", "--gpu", "1")
    assert finish(machine, *both, "--", "true").returncode == 1
    assert len(machine.status().slices) == 1
    blocker.kill()
    assert started(machine, *both)("start(1)\nmemory()[1]") == GIB


@pytest.mark.slow
def test_it_waits_for_an_agent_that_is_starting_and_outlives_its_restart(tmp_path):
    machine = Machine(tmp_path / "new")
    with subprocess.Popen(
        machine.run_command("--memory", "2Gi", "--", *PUPPET),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            machine.start_agent()
            Puppet(process)("start()")
            machine.agent.terminate()
            assert machine.agent.wait() == 0
            machine.start_agent()
            eventually(lambda: [use.pids for use in machine.status().slices] == [(process.pid,)])
        finally:
            machine.kill_agent()


@pytest.mark.slow
def test_an_agent_with_no_driver_says_so_unless_kubernetes_is_still_installing_one(tmp_path):
    command = [*GPUSLICE, "agent", "--state-dir", tmp_path, "--driver-root", tmp_path]
    done = subprocess.run([*command, "--standalone"], capture_output=True, text=True)
    assert done.returncode == 1 and "libnvidia-ml.so.1" in done.stderr and "Traceback" not in done.stderr
    machine = Machine(tmp_path)
    machine.agent = subprocess.Popen(command)
    try:
        eventually(machine.answers)
        assert "--standalone" in finish(machine, "--", "true").stderr
    finally:
        machine.kill_agent()


@pytest.mark.parametrize(
    ("app", "arguments", "cause"),
    [
        (run.app, "--memory lots true", "not a quantity"),
        (run.app, "--memory 2 true", "with its unit"),
        (run.app, "--compute 50 --limit 20 true", "below --compute"),
        (run.app, "--suspend-after soon true", "not a duration"),
        (run.app, "--suspend-after 0 true", "from 1s"),
        (agent.app, "--oversubscription nan", "from 1 to 100"),
        (agent.app, "--turn 0", "at least 1s"),
        (agent.app, "--max-quota 5", "--min-quota is 20"),
        (agent.app, "--max-quota nan", "--max-quota is nan"),
        (agent.app, "--update-rate 1.5", "between 0 and 1"),
        (agent.app, "--window-size 10", "ten times"),
        (agent.app, "--policy fastest", "adaptive or kubeshare"),
    ],
)
def test_bad_figures_are_refused_at_once(tmp_path, app, arguments, cause):
    with pytest.raises(BadInput, match=cause):
        CliRunner().invoke(app, ["--state-dir", str(tmp_path), *arguments.split()], catch_exceptions=False)
