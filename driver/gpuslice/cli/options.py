"""Defines the options that commands share with kubectl, and connects to the cluster that they name.

The module is light to import, which keeps `--help` quick.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpuslice.api.errors import BadInput, GpusliceError
from gpuslice.cli import completion, impersonation

if TYPE_CHECKING:
    from gpuslice.kube.client import Client

# Completion finds what was given under the parameters' names: kubeconfig, context and namespace.
Kubeconfig = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE", help="The kubeconfig to use. The default is $KUBECONFIG, or ~/.kube/config."
    ),
]
Context = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="The kubeconfig context to use.", autocompletion=completion.contexts),
]
Namespace = Annotated[
    str | None,
    typer.Option(
        "--namespace",
        "-n",
        metavar="NAME",
        help="The namespace to use. The default is the namespace of the kubeconfig context.",
        autocompletion=completion.namespaces,
    ),
]
AllNamespaces = Annotated[
    bool, typer.Option("--all-namespaces", "-A", help="Cover every namespace, and ignore -n.")
]
GpusliceNamespace = Annotated[
    str, typer.Option(metavar="NAME", help="The namespace in which the chart is installed.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print only JSON on standard output.")]


@asynccontextmanager
async def connect_to_cluster(
    kubeconfig: Path | None, context: str | None, namespace: str | None = None, all_namespaces: bool = False
) -> AsyncIterator[tuple["Client", str]]:
    """Yields a client that acts as --as says, and the namespace that is meant, which is empty for all."""
    from http import HTTPStatus

    import msgspec

    from gpuslice.api.validation import is_dns_label
    from gpuslice.kube.client import connect
    from gpuslice.kube.credentials import default_namespace
    from gpuslice.kube.errors import ApiError

    if namespace and not is_dns_label(namespace):
        raise BadInput(f"{namespace[:80]!r} cannot be the name of a namespace: correct -n")
    try:
        async with connect(kubeconfig, context, impersonation.asked_for()) as client:
            yield client, "" if all_namespaces else namespace or default_namespace(kubeconfig, context)
    except ApiError as error:
        if error.status == HTTPStatus.UNAUTHORIZED:
            raise GpusliceError(
                f"{error}: log in to the cluster again, or choose another --context"
            ) from error
        raise
    except msgspec.DecodeError as error:
        raise GpusliceError(
            f"the server's answer is not one that Kubernetes gives ({error}): check the kubeconfig's server"
        ) from error


def check_gpuslice_namespace(name: str) -> None:
    from gpuslice.api.validation import is_dns_label

    if not is_dns_label(name):
        raise BadInput(f"{name[:80]!r} cannot be the name of a namespace: correct --gpuslice-namespace")


def seconds(flag: str, text: str) -> float:
    from gpuslice.api.times import parse_duration

    try:
        return parse_duration(text)
    except BadInput as error:
        raise BadInput(f"{flag}: {error}") from None
