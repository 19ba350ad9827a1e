import tracemalloc
from pathlib import Path

import msgspec
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuslice.api.resource import Attribute, Device
from gpuslice.cel import selector as selector_module
from gpuslice.cel.admission import check_admission
from gpuslice.cel.budget import Budget
from gpuslice.cel.errors import TooCostly
from gpuslice.cel.selector import SelectorError, compile_selector, view
from tests.cel.corpus import DRIVER, VIEW, expand, our_verdict, recorded
from tests.cel.expressions import KUBERNETES, generate

SHARED = Path(__file__).parents[3] / "shared" / "cel"


def gpu(serial=0, driver=DRIVER, **attributes):
    kinds = {bool: "boolean", int: "integer", str: "string"}
    values = {"uuid": f"GPU-{serial}"} | attributes
    typed = {name: Attribute(**{kinds[type(value)]: value}) for name, value in values.items()}
    return view(driver, Device(name=f"gpu-{serial}", attributes=typed))


def matches(expression, device=VIEW):
    return compile_selector(expand(expression)).matches(device)


@pytest.fixture(autouse=True)
def fresh_selectors():
    selector_module._compile.cache_clear()


@pytest.fixture
def runs(monkeypatch):
    """The devices on which any selector was really run."""
    devices, frame = [], selector_module.Frame
    monkeypatch.setattr(
        selector_module, "Frame", lambda steps, device: devices.append(device) or frame(steps, device)
    )
    return devices


def test_every_recorded_verdict_of_kubernetes_is_ours():
    assert [(our_verdict(expression), expression) for _, expression in recorded()] == recorded()


@pytest.mark.skipif(
    not SHARED.is_dir(), reason="the outside table of selector verdicts is not beside this checkout"
)
def test_the_shared_verdicts_are_ours():
    spec = list(yaml.safe_load_all((SHARED / "device.yaml").read_text()))[1]["spec"]
    device = view(spec["driver"], msgspec.convert(spec["devices"][0], Device))
    cases = [line.split("\t") for line in (SHARED / "selectors.tsv").read_text().splitlines()[1:]]
    assert len(cases) > 50
    assert [[our_verdict(expression, device), expression] for _, expression in cases] == cases


@pytest.mark.parametrize(
    "expression",
    [
        "[3, 1, 2].sort() == [1, 2, 3] && ['b', 'a'].sort() == ['a', 'b']",
        "['ccc', 'a', 'bb'].sortBy(word, word.size()) == ['a', 'bb', 'ccc']",
        "[1, 2, 1].distinct() == [1, 2] && [1, 2].reverse() == [2, 1]",
        "lists.range(4).slice(1, 3) == [1, 2]",
        "[[1], [2, 3]].flatten() == [1, 2, 3] && [[[1]], [[2]]].flatten(2) == [1, 2]",
    ],
)
def test_list_functions_of_1_35_run_but_are_refused_for_1_34(expression):
    assert matches(expression)
    check_admission(expression, 35)
    with pytest.raises(SelectorError, match=r"needs Kubernetes 1\.35"):
        check_admission(expression, 34)


@pytest.mark.parametrize(
    ("expression", "mend"),
    [
        ("$a.productname == 'x'", 'did you mean device.attributes["gpuslice.dev"].productName?'),
        ("$a.pcieRoot == 'x'", 'did you mean device.attributes["resource.kubernetes.io"].pcieRoot?'),
        ("$a.memory == 1", 'did you mean device.capacity["gpuslice.dev"].memory?'),
        (
            "device.attributes['gpuslice.io'].index == 1",
            'did you mean device.attributes["gpuslice.dev"].index?',
        ),
        ("$a.profile == '1g.10gb'", "test with has() first"),
        ("device.attributes['nic.example.com'].speed > 1", "test device.driver first"),
        ("device.atributes.size() > 0", "did you mean attributes?"),
        ("device.productName == 'x'", 'try device.attributes["DRIVER"].productName'),
        ("$a.type == gpu", "text needs quotes"),
        ("$a.type.startswith('g')", "did you mean startsWith?"),
        ("contains($a.type, 'g')", "write x.contains(...)"),
        ("$a.cudaVersion >= semver('12.0.0')", 'write a.compareTo(semver("8.0.0")) >= 0'),
        ("$a.cudaVersion == '12.8.0'", "compareTo(semver("),
        ("$c.memory > quantity('1Gi')", 'write a.compareTo(quantity("40Gi")) > 0'),
        ("$c.memory > 40Gi", 'quantity("40Gi")'),
        ("$a.cudaVersion.isLessThan(semver('12.0'))", "write three numbers"),
        ("device.driver = 'x'", "column 15: syntax error at =: write =="),
        ("true\n  and false", "line 2, column 3: syntax error at and: write &&"),
        ("device.driver == “x”", 'write "'),
        ("$a.type.matches('\\d')", "double the backslash"),
        ("$a.type.matches('(')", "is not a regular expression"),
        ("[1, 'a'].size() > 0", "mixes int with string"),
        ("device.driver", "gives string, not bool"),
        ("  ", "it is empty"),
        ("$a.?type.orValue('').contains('g')", "after has() rather than through .?"),
    ],
)
def test_an_error_names_the_mend(expression, mend):
    with pytest.raises(SelectorError) as raised:
        check_admission(expand(expression), 34)
        matches(expression)
    assert mend in str(raised.value)


def test_devices_that_differ_only_in_what_is_not_read_cost_one_run(runs):
    expression = "cel.bind(g, $a, g.model == 'a100' && !has(g.profile) && !('mig' in g))"
    verdicts = [matches(expression, gpu(at, model=["a100", "t4"][at % 2])) for at in range(100)]
    assert verdicts == [True, False] * 50
    assert len(runs) == 2


@pytest.mark.parametrize(
    "expression",
    [
        "$a.flag == true",
        "$a.?flag.orValue(false) == true",
        "$a['fl' + 'ag'] == true",
        "$a.exists(name, value, value == true)",
        "device.attributes[device.driver].flag == true",
        "device.attributes[device.driver].exists(name, value, value == true)",
        "[device].all(d, d.attributes['gpuslice.dev'].flag == true)",
    ],
)
def test_a_remembered_verdict_is_never_given_for_a_device_that_differs(expression):
    assert matches(expression, gpu(flag=True))
    assert not matches(expression, gpu(flag=1))


def test_a_remembered_verdict_is_never_given_for_another_driver():
    assert matches("has($a.flag)", gpu(flag=True))
    assert not matches("has($a.flag)", gpu(driver="other.example.com", flag=True))


def test_an_error_is_remembered_but_names_each_device(runs):
    for serial in range(3):
        with pytest.raises(SelectorError, match=f"fails on device gpu-{serial}"):
            matches("$a.missing == 1", gpu(serial))
    assert len(runs) == 1


def doubling(start, step, test):
    """An expression whose value doubles sixty times."""
    return f"cel.bind(x, {start}, " + f"cel.bind(x, {step}, " * 60 + test + ")" * 61


@pytest.mark.parametrize(
    "expression",
    [
        pytest.param("lists.range(9223372036854775807).size() > 0", id="a huge range"),
        pytest.param("cel.bind(r, lists.range(3000), r.all(a, r.all(b, true)))", id="nested loops"),
        pytest.param(doubling("$a.type", "x + x", "x == ''"), id="a doubling string"),
        pytest.param(doubling("[1]", "x + x", "x.size() > 0"), id="a doubling list"),
        pytest.param(doubling("dyn(1)", "dyn([x, x])", "x == x"), id="a shared tree"),
        pytest.param(doubling("1", "{x: x}", "x == x"), id="a doubling type"),
        pytest.param(doubling("'aaaa'", "x.replace('a', x)", "x == ''"), id="replace"),
        pytest.param("cel.bind(r, lists.range(9000), sets.contains(r, r))", id="sets"),
        pytest.param(
            "lists.range(9000).all(n, 'a'.matches('\\\\pL{' + string(n % 999) + '}') || true)", id="patterns"
        ),
    ],
)
def test_a_costly_selector_fails_in_bounded_memory_and_nothing_absorbs_that(expression):
    tracemalloc.start()
    try:
        with pytest.raises(SelectorError, match=r"costs too much|too large"):
            matches(f"({expression}) || true")
        assert tracemalloc.get_traced_memory()[1] < 64 << 20
    finally:
        tracemalloc.stop()


def test_an_overdrawn_budget_is_not_remembered_as_a_verdict():
    selector = compile_selector(expand("lists.range(1000 + $a.uuid.size()).size() > 0"))
    with pytest.raises(TooCostly):
        selector.verdict(gpu(), Budget(500))
    assert selector.verdict(gpu(), Budget(2000)) is True


def test_a_long_list_of_uuids_is_cheap_on_any_number_of_devices():
    selector = compile_selector(expand(f"$a.uuid in {[f'GPU-{at}' for at in range(700)]}"))
    assert sum(selector.matches(gpu(serial)) for serial in range(10_000)) == 700


@pytest.mark.parametrize(
    "nest",
    [
        lambda depth: "[" * depth + "]" * depth + ".size() == 1",
        lambda depth: "0" + " + 0" * depth + " == 0",
        lambda depth: "false ? false : " * depth + "true",
        lambda depth: "[1].all(x, " * depth + "true" + ")" * depth,
        lambda depth: "!(" * depth + "true" + ")" * depth,
    ],
)
def test_nesting_works_to_near_the_limit_and_is_refused_beyond(nest):
    assert matches(nest(240))
    with pytest.raises(SelectorError, match="nested more than 250 deep"):
        matches(nest(600))


def test_a_chain_of_conditions_is_limited_only_by_length():
    assert matches("false||" * 1400 + "true")
    with pytest.raises(SelectorError, match="longer than 10240 bytes"):
        matches("false||" * 1500 + "true")


_SAMPLES = generate(KUBERNETES, 0, 100) + [expression for _, expression in recorded()]


@settings(max_examples=400)
@given(st.sampled_from(_SAMPLES), st.sampled_from(_SAMPLES), st.data())
def test_mangled_text_raises_nothing_but_a_selector_error(first, second, data):
    cut, resume = data.draw(st.integers(0, len(first))), data.draw(st.integers(0, len(second)))
    expression = first[:cut] + data.draw(st.text(max_size=2)) + second[resume:]
    assert our_verdict(expression) in ("fits", "no-fit", "error", "rejected")
