"""Defines the command `gpuslice check`."""

import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpuslice.api.errors import BadInput
from gpuslice.cli import completion, impersonation, options, terminal
from gpuslice.cli.interrupts import run_async

if TYPE_CHECKING:
    from gpuslice.commands.check.verdicts import Verdict

app = typer.Typer()

_COLOURS = {"fits": "green", "no-fit": "yellow", "error": "red"}


@app.command("check")
def check(
    files: Annotated[
        list[Path],
        typer.Argument(
            metavar="FILE",
            help="Manifests in YAML or JSON. A folder stands for its files, and - for standard input.",
        ),
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print the result for each claim as JSON.")] = False,
    every_device: Annotated[
        bool, typer.Option("--all-devices", help="Name every device, not just a few.")
    ] = False,
    kubernetes_version: Annotated[
        str | None,
        typer.Option(
            help=(
                "Validate as this Kubernetes version does. The default is the cluster's version, or 1.34 "
                "without a cluster."
            )
        ),
    ] = None,
    namespace: Annotated[
        str,
        typer.Option(
            "--namespace",
            "-n",
            metavar="NAME",
            help="Use this namespace for claims and templates that name none.",
            show_default=False,
            autocompletion=completion.namespaces,
        ),
    ] = "",
    kubeconfig: Annotated[
        Path | None, typer.Option(help="The kubeconfig to use if the files hold no ResourceSlice.")
    ] = None,
    context: options.Context = None,
) -> None:
    """Try classes and claims before applying them, and show which devices match and why the rest do not.

    Each claim, template or pod with slice annotations is checked on its own, against the classes,
    ResourceSlices and allocated claims in the files. If the files hold no ResourceSlice, those of the live
    cluster are used. Exits with 1 unless every claim fits.
    """
    from gpuslice.commands.check.inventory import Inventory, is_checked
    from gpuslice.commands.check.jobs import job_warnings
    from gpuslice.commands.check.manifests import read_manifests
    from gpuslice.commands.check.sources import read_sources
    from gpuslice.commands.check.suspension import memory_limit_warnings, policy_warnings
    from gpuslice.commands.check.topology import topology_warnings
    from gpuslice.commands.check.verdicts import evaluate

    minor = _minor(kubernetes_version) if kubernetes_version else None
    documents = [each for source in read_sources(files, terminal.note) for each in source.documents]
    manifests = read_manifests(documents)
    for warning in (*job_warnings(documents), *policy_warnings(documents)):
        terminal.note(warning)
    manifests = [
        replace(each, namespace=each.namespace or namespace) if "ResourceClaim" in each.kind else each
        for each in manifests
    ]
    if not any(each.kind not in ("Node", "Namespace") for each in manifests):
        raise BadInput(
            "the files hold no ResourceClaim, ResourceClaimTemplate, DeviceClass or pod with the annotation "
            "gpuslice.dev/memory: give some"
        )
    inventory = Inventory()
    if not any(map(is_checked, manifests)):
        terminal.note("there is nothing to check: the files hold no class, template or unallocated claim")
    elif not any(each.kind == "ResourceSlice" for each in manifests):
        from gpuslice.commands.check.live import read_cluster

        inventory, notes = run_async(read_cluster(kubeconfig, context, impersonation.asked_for()))
        for note in notes:
            terminal.note(note)
    inventory.minor = minor or inventory.minor
    verdicts = evaluate(inventory, manifests)
    _print(verdicts, as_json, every_device)
    for warning in (
        *topology_warnings(documents, manifests, inventory.cluster),
        *memory_limit_warnings(documents, manifests, inventory, namespace),
    ):
        terminal.note(warning)
    # A class for hardware that is not there yet is no fault.
    if any(each.outcome == "error" or (each.outcome == "no-fit" and _is_claim(each)) for each in verdicts):
        raise typer.Exit(1)


def _minor(version: str) -> int:
    form = re.fullmatch(r"v?1\.([0-9]{2})(\.[0-9]+)?", version)
    if form is None or int(form[1]) < 34:
        raise BadInput(f"--kubernetes-version is {version!r}: write 1.34 or a later one")
    return int(form[1])


def _is_claim(verdict: "Verdict") -> bool:
    return verdict.subject.kind != "DeviceClass"


def _print(verdicts: list["Verdict"], as_json: bool, every_device: bool) -> None:
    from gpuslice.commands.check import report

    if as_json:
        terminal.say_json([report.as_json(each) for each in verdicts if _is_claim(each)])
        for verdict in verdicts:
            class_error = [verdict.message] if verdict.outcome == "error" and not _is_claim(verdict) else []
            for line in (*class_error, *(f"warning: {each}" for each in verdict.warnings)):
                terminal.note(f"{verdict.subject}: {line}")
        return
    for verdict in verdicts:
        outcome = terminal.Styled(f"{verdict.outcome:7}", _COLOURS[verdict.outcome], bold=True)
        terminal.say(outcome, f" {verdict.subject} ({verdict.subject.origin})")
        for line in report.as_lines(verdict, every_device=every_device):
            terminal.say(f"        {line}")
