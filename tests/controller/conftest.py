import pytest

from gpuslice.sandbox.chart import CONTROLLER, local_controller
from tests.controller.manifests import Tenant


@pytest.fixture(scope="module")
def controller(plane):
    with local_controller(plane) as processes:
        yield processes
        processes.check()
        assert "Traceback" not in processes.log(CONTROLLER).read_text()


@pytest.fixture
def tenant(plane, add_hollow_nodes, namespace):
    """Its claims are gone before the next test starts, so that nodes of the same name are empty again."""
    tenant = Tenant(plane, namespace)
    yield tenant
    tenant.kubectl("delete", "pods", "--all", "--force", "--wait=false")
    tenant.kubectl("delete", "resourceclaims", "--all", "--wait=false")
    tenant.until(lambda: not tenant.get("resourceclaims"), "the claims to go")
    plane.kubectl("delete", "resourceslices", "--field-selector=spec.driver=nic.example.com")
