"""What holds for every command. tests/diagnosis has the habits that need a cluster."""

import json
import os
import pty
import signal
import socket
import subprocess
import sys

import pytest
import typer

from gpuslice.cli import group, progress_report, terminal
from gpuslice.cli.main import app
from gpuslice.commands.resize.progress import Progress, State
from tests.cli.running import completions, gpuslice
from tests.controller.manifests import claim, nic_slice, request

COMMAND = [sys.executable, "-P", "-m", "gpuslice"]
COMMANDS = typer.main.get_command(app).commands
ASKING = [["why", "pod"], ["queues"], ["doctor"], ["resize", "pod", "--compute=5"]]


@pytest.fixture
def port():
    """Ours, and it refuses connections until it is told to listen."""
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        yield ours


@pytest.fixture
def kubeconfig(tmp_path, port):
    path, server = tmp_path / "kubeconfig", f"https://127.0.0.1:{port.getsockname()[1]}"
    contexts = [{"name": name, "context": {"cluster": "one"}} for name in ("work", "home")]
    clusters = [{"name": "one", "cluster": {"server": server}}]
    path.write_text(json.dumps({"current-context": "work", "clusters": clusters, "contexts": contexts}))
    return path


def test_help_imports_nothing_heavy():
    """That is what keeps it under 300 ms: typer takes a third of that, and each of these as much again."""
    asked = [[], *([name] for name in COMMANDS)]
    asked += [[name, its] for name, each in COMMANDS.items() for its in getattr(each, "commands", ())]
    program = (
        "import sys, typer; given = set(sys.modules); from gpuslice.cli.main import app\n"
        f"for words in {asked}: app([*words, '--help'], standalone_mode=False)\n"
        "print(*set(sys.modules) - given, file=sys.stderr)"
    )
    done = subprocess.run([sys.executable, "-P", "-c", program], capture_output=True, text=True, check=True)
    heavy = {"aiohttp", "asyncio", "celpy", "cryptography", "grpc", "kubernetes", "lark", "matplotlib"}
    heavy |= {"msgspec", "numpy", "prometheus_client", "pynvml", "rich", "ruamel", "yaml"}
    assert done.stdout.count("Usage: ") == len(asked)
    assert heavy & set(done.stderr.split()) == set()


def test_no_usage_line_repeats_its_brackets_or_dots():
    for name in COMMANDS:
        usage = gpuslice(name, "--help").out.split("\n\n")[0]
        assert not any(twice in usage for twice in ("[[", "]]", "...]...", "...}...")), usage


def test_a_refusal_names_its_reason_once(capsys):
    refusal = Progress(State.REFUSED, "MIG", "it cannot be suspended (MIG): use a slice")
    progress_report.say_result("claim a", refusal, [])
    assert (
        capsys.readouterr().err == "gpuslice: claim a: refused (MIG): it cannot be suspended: use a slice\n"
    )


def test_a_command_that_takes_a_kubeconfig_takes_a_context_too():
    for name, command in COMMANDS.items():
        flags = {flag for each in command.params for flag in each.opts}
        if "--kubeconfig" in flags and name not in ("controller", "plugin"):
            assert "--context" in flags, name
            assert ("--all-namespaces" in flags) == ("-A" in flags), name


@pytest.mark.parametrize(
    "words",
    [
        "-n Bad why pod",
        "--json -nBad why pod",
        "--namespace=Bad -A why",
        "why pod -n=Bad",
        "-n good why pod -n Bad",
    ],
)
def test_flags_stand_before_or_after_the_command(words):
    assert gpuslice(*words.split()) == (
        2,
        "",
        "gpuslice: 'Bad' cannot be the name of a namespace: correct -n\n",
    )


def test_a_flag_before_a_group_goes_to_its_command():
    assert gpuslice("--json", "simulate", "share", "--seconds=0.01").json["seconds"] == 0.01


@pytest.mark.parametrize("words", ASKING, ids=lambda words: words[0])
def test_an_unreachable_server_is_one_line_and_no_json(words, kubeconfig):
    status, out, err = gpuslice("--kubeconfig", kubeconfig, "--json", *words)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert "no answer from the API server" in err


@pytest.mark.parametrize("text", [None, "", "clusters: [", "- a list", "\0\1"])
def test_a_bad_kubeconfig_is_bad_input(text, tmp_path):
    if text is not None:
        (tmp_path / "bad").write_text(text)
    status, out, err = gpuslice("doctor", "--kubeconfig", tmp_path / "bad")
    assert (status, out) == (2, "")
    assert "give --kubeconfig" in err


def test_an_unknown_context_is_bad_input(kubeconfig):
    status, _, err = gpuslice("--context", "wrok", "queues", "--kubeconfig", kubeconfig)
    assert status == 2
    assert "wrok" in err


def test_a_fault_of_ours_is_one_line_and_not_taken_for_an_answer(monkeypatch):
    monkeypatch.setattr("gpuslice.cli.options.connect_to_cluster", lambda *_: 1 / 0)
    monkeypatch.delenv("GPUSLICE_DEBUG", raising=False)
    status, _, err = gpuslice("queues")
    assert (status, err.count("\n")) == (70, 1)
    assert "ZeroDivisionError" in err
    monkeypatch.setenv("GPUSLICE_DEBUG", "1")
    with pytest.raises(ZeroDivisionError):
        gpuslice("queues")


def test_ctrl_c_ends_it_quietly(kubeconfig, port):
    port.listen()
    port.settimeout(120)
    with (
        subprocess.Popen(
            [*COMMAND, "queues", "--kubeconfig", kubeconfig],
            stderr=subprocess.PIPE,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as process,
        port.accept()[0],
    ):
        process.send_signal(signal.SIGINT)
        _, err = process.communicate(timeout=60)
    assert (process.returncode, err) == (130, b"")


def test_a_closed_pipe_ends_it_quietly():
    read, write = os.pipe()
    os.close(read)
    with os.fdopen(write) as pipe:
        done = subprocess.run([*COMMAND, "why", "--help"], stdout=pipe, stderr=subprocess.PIPE, check=False)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.parametrize(
    ("variables", "shown"),
    [({}, b"\x1b[31mred\x1b[0m"), ({"NO_COLOR": "1"}, b"red"), ({"TERM": "dumb"}, b"red")],
)
def test_a_terminal_gets_colour_unless_it_declines(variables, shown, monkeypatch):
    for name, value in ({"NO_COLOR": "", "TERM": "xterm"} | variables).items():
        monkeypatch.setenv(name, value)
    ours, theirs = pty.openpty()
    with os.fdopen(ours, "rb", buffering=0) as screen, os.fdopen(theirs, "w") as out:
        monkeypatch.setattr(sys, "stdout", out)
        terminal.say(terminal.Styled("red", "red"))
        monkeypatch.undo()
        assert screen.readline().strip() == shown


def test_a_pipe_gets_no_colour_and_no_ones_control_characters(capsys):
    terminal.say_table(["A", "B"], [[terminal.Styled("x\x1b[2J", "red"), "one\ntwo"]])
    assert capsys.readouterr().out == "A          B\nx\\x1b[2J   one\\ntwo\n"


def test_kubectl_is_offered_commands_flags_and_contexts(kubeconfig):
    assert completions("wh") == ["why", ":4"]
    assert completions("-n", "team", "queues", "--all") == ["--all-namespaces", ":4"]
    assert completions("doctor", f"--kubeconfig={kubeconfig}", "--context", "") == ["work", "home", ":4"]
    assert completions("check", "") == [":0"]


def test_completion_is_silent_when_the_cluster_is_out_of_reach(kubeconfig):
    assert completions("why", "--kubeconfig", kubeconfig, "") == [":4"]


def test_check_puts_claims_that_name_no_namespace_in_the_one_given(tmp_path):
    elsewhere = claim("b", request()) | {"metadata": {"name": "b", "namespace": "own"}}
    (tmp_path / "a.json").write_text(json.dumps([claim("a", request()), elsewhere, nic_slice("node")]))
    assert [each["namespace"] for each in gpuslice("-n", "team", "check", tmp_path, "--json").json] == [
        "team",
        "own",
    ]


def test_as_kubectls_plugin_it_goes_by_that_name_but_leaves_kubectls_completion_alone(monkeypatch):
    assert "Usage: kubectl gpuslice why" in gpuslice("why", "-h", program="kubectl-gpuslice").out
    monkeypatch.setattr(sys, "argv", ["kubectl-gpuslice", "--install-completion"])
    assert group.name_as_typed() is None
