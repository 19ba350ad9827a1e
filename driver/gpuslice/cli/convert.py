"""Defines the command `gpuslice convert`."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpuslice.api.errors import BadInput, GpusliceError
from gpuslice.api.names import DRIVER
from gpuslice.cli import options
from gpuslice.cli.interrupts import run_async
from gpuslice.cli.terminal import note, say_json

if TYPE_CHECKING:
    from gpuslice.api.resource import ResourceSlice
    from gpuslice.commands.convert.objects import Finding
    from gpuslice.commands.convert.texts import Rewritten
    from gpuslice.manifests.conversion.cards import Card

app = typer.Typer()

_PATIENCE = 20


@app.command("convert")
def convert(
    files: Annotated[
        list[Path],
        typer.Argument(
            metavar="FILE",
            help="Manifests in YAML or JSON. A folder stands for its files, and - for standard input.",
        ),
    ],
    in_place: Annotated[
        bool, typer.Option("--in-place", "-i", help="Rewrite the files instead of printing the result.")
    ] = False,
    device_class: Annotated[
        str, typer.Option("--class", help="The DeviceClass to claim GPUs from.")
    ] = DRIVER,
    gpu_memory: Annotated[
        str | None,
        typer.Option(
            help=(
                "The claimable memory of one GPU, such as 79Gi, or of each size, as in 22Gi,79Gi. Fractions "
                "and percentages are taken of it. The default is to ask the cluster."
            )
        ),
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print a JSON report instead of the manifests.")
    ] = False,
    kubeconfig: options.Kubeconfig = None,
    context: options.Context = None,
) -> None:
    """Rewrite manifests for NVIDIA's device plugin or DRA driver, HAMi, KAI, Run:ai or Volcano.

    Comments and layout are kept. Anything that has no equivalent is reported on standard error. Exits with 1
    if a GPU request is left as it was. Exits with 2, and writes nothing, if a file is invalid.
    """
    from gpuslice.api.validation import is_dns_subdomain
    from gpuslice.commands.check.documents import decode_text
    from gpuslice.commands.check.sources import read_sources
    from gpuslice.commands.convert.known_cards import KnownCards
    from gpuslice.commands.convert.objects import Moved
    from gpuslice.commands.convert.rewriting import rewrite
    from gpuslice.commands.convert.texts import convert_text
    from gpuslice.manifests.conversion.pods import Options

    if not is_dns_subdomain(device_class):
        raise BadInput(f"--class is {device_class[:80]!r}: name one that `kubectl get deviceclasses` lists")
    given = _given_cards(gpu_memory)
    if in_place and Path("-") in files:
        raise BadInput("standard input cannot be rewritten: name the files, or drop --in-place")
    sources = list(read_sources(files, note))
    if not any(each.documents for each in sources):
        raise BadInput("the files hold no manifest: give some")
    documents = [document for each in sources for document in each.documents]
    cards = given or KnownCards(documents, lambda: run_async(_slices(kubeconfig, context)), note)
    settings = Options(device_class, cards=cards)
    moved = Moved.among((each.data for each in documents), settings)
    results = [convert_text(decode_text(each.raw, each.name), each.name, settings, moved) for each in sources]
    findings = [finding for each in results for finding in each.findings]
    if in_place:
        rewrite(zip(sources, (each.text for each in results), strict=True))
    elif not as_json:
        sys.stdout.buffer.write(_joined(results).encode())
        sys.stdout.flush()
    _report(findings, as_json)
    if any(each.left for each in findings):
        raise typer.Exit(1)


def _given_cards(gpu_memory: str | None) -> list["Card"]:
    from gpuslice.manifests.conversion.cards import Card
    from gpuslice.manifests.conversion.extended_resources import read_gpu_memory

    try:
        sizes = [] if gpu_memory is None else gpu_memory.split(",")
        return [Card("", read_gpu_memory(each.strip())) for each in sizes]
    except BadInput as error:
        raise BadInput(f"--gpu-memory: {error}") from None


async def _slices(kubeconfig: Path | None, context: str | None) -> Sequence["ResourceSlice"]:
    import asyncio

    from gpuslice.kube.kinds import SLICES

    try:
        async with asyncio.timeout(_PATIENCE), options.connect_to_cluster(kubeconfig, context) as (client, _):
            return (await client.list(SLICES, fields=f"spec.driver={DRIVER}")).items
    except TimeoutError:
        raise GpusliceError(f"it did not answer in {_PATIENCE} s") from None


def _joined(results: Sequence["Rewritten"]) -> str:
    if len(results) == 1:
        return results[0].text
    # kubectl reads a stream that begins with { as JSON throughout.
    marker = "" if all(each.is_json for each in results) else "---\n"
    return "".join(
        marker * (not each.text.startswith("---")) + each.text + "\n" * (not each.text.endswith("\n"))
        for each in results
    )


def _report(findings: Sequence["Finding"], as_json: bool) -> None:
    if as_json:
        about = ("origin", "kind", "name", "namespace", "warnings", "left")
        say_json(
            [
                {key: getattr(each, key) for key in about} | {"templates": [*each.templates]}
                for each in findings
            ]
        )
        return
    for finding in findings:
        made = [f"now claims from {', '.join(finding.templates)}"] if finding.templates else []
        for line in (*made, *(f"warning: {each}" for each in finding.warnings), *finding.left):
            note(f"{finding}: {line}")
    if not findings:
        note("there is nothing to convert")
