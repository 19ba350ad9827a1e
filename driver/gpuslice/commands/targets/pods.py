"""Finds a pod by its name, and says what may have been meant if there is none."""

from gpuslice.api.errors import BadInput
from gpuslice.api.owners import deployment_of
from gpuslice.cel.errors import closest
from gpuslice.commands.diagnosis.objects import PODS, Pod
from gpuslice.commands.diagnosis.reader import ClusterReader, Forbidden, if_allowed
from gpuslice.commands.diagnosis.words import join_names
from gpuslice.kube.kinds import NAMESPACES


async def find_pod(reader: ClusterReader, namespace: str, name: str) -> Pod:
    """Raises `BadInput`, with what may have been meant, if there is no such pod."""
    if pod := await pod_named(reader, namespace, name):
        return pod
    raise BadInput(await no_such_pod(reader, namespace, name, was=False))


async def pod_named(reader: ClusterReader, namespace: str, name: str) -> Pod | None:
    try:
        return await reader.get(PODS, name, namespace) if namespace else await _only_one_named(reader, name)
    except Forbidden as denied:
        raise Forbidden(f"{denied}: give -n and a namespace of your own") from None


async def _only_one_named(reader: ClusterReader, name: str) -> Pod | None:
    pods = list((await reader.list_all(PODS, fields=f"metadata.name={name}")).values())
    if len(pods) > 1:
        namespaces = join_names([pod.metadata.namespace for pod in pods])
        raise BadInput(f"there is a pod {name} in each of {namespaces}: choose one with -n, in place of -A")
    return pods[0] if pods else None


async def no_such_pod(reader: ClusterReader, namespace: str, name: str, *, was: bool) -> str:
    if not namespace:
        return f"there is no pod {name} in any namespace: `gpuslice why -A` lists those that wait"
    cause = f"there is no pod {name} in namespace {namespace}{' any more' * was}"
    if elsewhere := await if_allowed(reader.list_all(PODS, fields=f"metadata.name={name}")):
        return f"{cause}: did you mean -n {next(iter(elsewhere.values())).metadata.namespace}?"
    names = [pod.metadata.name for pod in (await if_allowed(reader.list_all(PODS, namespace)) or {}).values()]
    # The pods of a Job or a Deployment have its name as a prefix.
    if near := min((each for each in names if each.startswith(f"{name}-")), default=closest(name, names)):
        pod = (await reader.list_all(PODS, namespace))[f"{namespace}/{near}"]
        owner = pod.metadata.owner
        if deployment_of(pod) == f"{namespace}/{name}":
            near = f"deployment/{name}"
        elif owner and owner.name == name:
            near = f"{owner.kind.lower()}/{name}"
        return f"{cause}: did you mean {near}?"
    if not names and (known := await if_allowed(reader.list_all(NAMESPACES))) and namespace not in known:
        near = closest(namespace, known)
        return f"there is no namespace {namespace}: " + (f"did you mean -n {near}?" if near else "correct -n")
    return f"{cause}: check the name with `kubectl get pods`, or give -n"
