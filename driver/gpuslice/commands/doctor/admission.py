"""Checks the webhook, its certificate, and the admission policies that guard allocations."""

from collections.abc import AsyncIterator
from datetime import UTC, datetime, timedelta
from http import HTTPStatus

from cryptography import x509

from gpuslice.api.chart import FENCE, TERM, WEBHOOK_CONFIGURATION
from gpuslice.api.names import DRIVER
from gpuslice.api.resource import ResourceClaim
from gpuslice.commands.diagnosis.controller_state import gates_pods, is_controller_enabled
from gpuslice.commands.diagnosis.objects import BINDINGS, POLICIES, WEBHOOKS
from gpuslice.commands.diagnosis.reader import ClusterReader, if_allowed
from gpuslice.commands.doctor.finding import Finding, Result
from gpuslice.kube.client import Client
from gpuslice.kube.errors import ApiError
from gpuslice.kube.kinds import CLAIMS

_RESTORE = "Restore it with `helm upgrade`."
_SLICE_GUARD = "gpuslice-slices"
_OFF = Finding(Result.NOTE, "none is installed, which is correct while the controller is turned off")
# The controller renews it well before this.
_OVERDUE = timedelta(days=30)


async def webhook(reader: ClusterReader, namespace: str) -> AsyncIterator[Finding]:
    if await gates_pods(reader, namespace):
        yield Finding(
            Result.OK, f"it added the scheduling gate to a pod in a dry run in namespace {namespace}"
        )
    elif await reader.get(WEBHOOKS, WEBHOOK_CONFIGURATION):
        yield Finding(
            Result.FAILED,
            "a pod with a claim got no scheduling gate in a dry run, and gangs and the autoscaler need that "
            "gate",
            "Check that a controller pod is ready, and that no firewall or NetworkPolicy keeps the API "
            "server from its port 9443.",
        )
    elif await is_controller_enabled(reader):
        yield Finding(
            Result.FAILED, f"there is no MutatingWebhookConfiguration {WEBHOOK_CONFIGURATION}", _RESTORE
        )
    else:
        yield _OFF


async def certificate(reader: ClusterReader, _: str) -> AsyncIterator[Finding]:
    configuration = await reader.get(WEBHOOKS, WEBHOOK_CONFIGURATION)
    if configuration is None or not configuration.webhooks:
        yield Finding(Result.NOTE, "there is no webhook, so no certificate is needed")
        return
    bundles = {each.client_config.ca_bundle for each in configuration.webhooks}
    findings = [assess_bundle(bundle, datetime.now(UTC)) for bundle in sorted(bundles)]
    yield next((each for each in findings if each.result is not Result.OK), findings[0])


def assess_bundle(bundle: bytes, now: datetime) -> Finding:
    fix = "The controller renews it, and fills in caBundle: see its log. GitOps must ignore that field."
    try:
        ends = max(each.not_valid_after_utc for each in x509.load_pem_x509_certificates(bundle))
    except ValueError:
        return Finding(Result.FAILED, "the webhook's caBundle holds no certificate", fix)
    if ends < now:
        return Finding(Result.FAILED, f"it expired on {ends:%Y-%m-%d}", fix)
    if ends < now + _OVERDUE:
        return Finding(Result.WARNING, f"it expires on {ends:%Y-%m-%d}, and should have been renewed", fix)
    return Finding(Result.OK, f"valid until {ends:%Y-%m-%d}")


async def fence(reader: ClusterReader, _: str) -> AsyncIterator[Finding]:
    if problem := await _policy_problem(reader, _SLICE_GUARD):
        cause = f"{problem}, so a pod that asks for a slice by annotation may start with no GPU"
        yield Finding(Result.WARNING, cause, _RESTORE)
    if not await is_controller_enabled(reader):
        if await reader.get(BINDINGS, FENCE):
            fix = "Install the controller again, or remove what is left with `gpuslice cleanup`."
            yield Finding(
                Result.FAILED,
                f"the admission policy {FENCE} is installed without a controller, so no GPU can be allocated",
                fix,
            )
        else:
            yield _OFF
        return
    if problem := await _policy_problem(reader, TERM):
        yield Finding(Result.FAILED, f"{problem}, so a former leader's writes are not refused", _RESTORE)
    if problem := await _policy_problem(reader, FENCE):
        yield Finding(
            Result.FAILED, f"{problem}, so others can allocate GPUs and bypass the queues", _RESTORE
        )
        return
    claims = (await if_allowed(reader.list_all(CLAIMS)) or {}).values()
    claim = next((c for c in claims if not c.status.allocation and not c.metadata.deletion_timestamp), None)
    refused = claim and await _is_refused(reader.client, claim)
    if refused is False:
        fix = f"The ValidatingAdmissionPolicy or its binding has been edited. {_RESTORE}"
        yield Finding(
            Result.FAILED, f"the admission policy {FENCE} let an allocation through in a dry run", fix
        )
    else:
        proof = (
            "refused an allocation in a dry run"
            if refused
            else "has a binding that denies (there is no pending claim to try it on)"
        )
        yield Finding(Result.OK, f"the admission policy {FENCE} {proof}")


async def _policy_problem(reader: ClusterReader, name: str) -> str:
    if await reader.get(POLICIES, name) is None:
        return f"there is no ValidatingAdmissionPolicy {name}"
    binding = await reader.get(BINDINGS, name)
    if binding is None or binding.spec.policy_name != name:
        return f"the policy {name} has no binding"
    return "" if "Deny" in binding.spec.validation_actions else f"the binding of {name} does not deny"


async def _is_refused(client: Client, claim: ResourceClaim) -> bool | None:
    """Returns whether a dry run of an allocation is refused by the policy.

    Returns None if the dry run fails for another cause, such as a change to the claim.
    """
    requests = claim.spec.devices.requests
    if not requests or not requests[0].alternatives:
        return None
    result = {"request": requests[0].alternatives[0][0], "driver": DRIVER, "pool": "probe", "device": "probe"}
    meta = claim.metadata
    try:
        await client.request(
            "PATCH",
            CLAIMS.path(meta.namespace, meta.name, "status"),
            {
                "metadata": {"resourceVersion": meta.resource_version},
                "status": {"allocation": {"devices": {"results": [result]}}},
            },
            query={"dryRun": "All"},
            content_type="application/merge-patch+json",
        )
    except ApiError as error:
        return True if error.status == HTTPStatus.FORBIDDEN and FENCE in str(error) else None
    return False
