"""Reads an inventory from a cluster, and writes nothing."""

import re
from contextlib import suppress
from pathlib import Path

import msgspec

from gpuslice.api.errors import BadInput, GpusliceError
from gpuslice.api.meta import Object
from gpuslice.commands.check.inventory import Inventory
from gpuslice.kube import kinds
from gpuslice.kube.client import Client, connect
from gpuslice.kube.errors import ApiError
from gpuslice.kube.impersonation import Impersonation

_FORBIDDEN = 403
# Without the right to list one of these we can still check, less well.
_OPTIONAL: dict[kinds.Kind[Object], str] = {
    kinds.CLAIMS: "every device is taken to be free",
    kinds.NODES: "slices' node selectors are not checked",
    kinds.NAMESPACES: "permission for adminAccess is not checked",
}


async def read_cluster(
    kubeconfig: Path | None, context: str | None, impersonation: Impersonation
) -> tuple[Inventory, list[str]]:
    """Returns the inventory, and a note on each kind that the user may not list.

    Raises `BadInput` if the cluster cannot be read.
    """
    try:
        async with connect(kubeconfig, context, impersonation) as client:
            return await _read(client)
    except GpusliceError as error:
        raise BadInput(f"the files hold no ResourceSlice, so a cluster is needed, but: {error}") from None


async def _read(client: Client) -> tuple[Inventory, list[str]]:
    version = msgspec.json.decode(await client.request("GET", "/version"))
    inventory, notes = Inventory(minor=int(re.sub(r"\D", "", version["minor"]))), []
    wanted: tuple[kinds.Kind[Object], ...] = (kinds.CLASSES, kinds.SLICES, *_OPTIONAL)
    for kind in wanted:
        try:
            listing = await client.list(kind)
        except ApiError as error:
            if error.status != _FORBIDDEN or kind not in _OPTIONAL:
                raise
            notes.append(f"you may not list {kind.plural} across the cluster, so {_OPTIONAL[kind]}")
            continue
        for item in listing.items:
            inventory.add(item)
    with suppress(ApiError):  # They serve only a warning, and most users may not list them.
        for queue in (await client.list(kinds.QUEUES)).items:
            inventory.add(queue)
    return inventory, notes
