import json

import pytest
from typer.testing import CliRunner

from gpuslice.api.errors import BadInput
from gpuslice.cli.simulate_share import app


def simulate(*arguments):
    return CliRunner().invoke(app, ["--seconds", "3", *arguments], catch_exceptions=False).stdout


def test_json_gives_each_tenants_share():
    tenants = json.loads(
        simulate("--json", "--tenant", "name=a, compute=25, kernel=5ms", "--tenant", "compute=75")
    )
    assert [(row["name"], row["share"]) for row in tenants["tenants"]] == [
        ("a", pytest.approx(25, abs=2)),
        ("tenant-2", pytest.approx(75, abs=2)),
    ]


@pytest.mark.parametrize("policy", ["adaptive", "kubeshare"])
def test_the_same_seed_gives_the_same_table(policy):
    flags = "--policy", policy, "--seconds", "10"
    table = simulate(*flags)
    assert "serving" in table
    assert table == simulate(*flags) != simulate(*flags, "--seed", "5")


@pytest.mark.slow
def test_the_plot_shows_every_tenant_even_one_that_never_ran(tmp_path):
    pytest.importorskip("matplotlib")
    simulate(
        "--plot", str(tmp_path / "held.svg"), "--tenant", "name=early", "--tenant", "name=late,start=9000"
    )
    assert all(name in (tmp_path / "held.svg").read_text() for name in ("early", "late"))
    with pytest.raises(BadInput, match="cannot write the plot"):
        simulate("--plot", str(tmp_path / "missing" / "held.png"))


@pytest.mark.parametrize(
    ("tenants", "cause"),
    [
        (["speed=3"], "'speed' is unknown"),
        (["compute=1,compute=2"], "repeated"),
        (["compute=2.5"], "whole number"),
        (["kernel=nan"], "milliseconds"),
        (["kernel=0"], "from 0.01"),
        (["name=$x$"], "a name is"),
        (["compute=50,limit=20"], "below its guarantee"),
        (["burst=4"], "either gap"),
        (["compute=60", "compute=60"], "add up to 120"),
        (["name=a", "name=a"], "same name"),
    ],
)
def test_a_bad_tenant_is_refused_with_its_cause(tenants, cause):
    with pytest.raises(BadInput, match=cause):
        simulate(*(f"--tenant={tenant}" for tenant in tenants))
