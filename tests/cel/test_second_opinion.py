"""On generated expressions we agree with cel-expr-python, the C++ implementation of CEL."""

from collections import Counter

import pytest

from gpuslice.cel.selector import SelectorError, compile_selector
from tests.agreement.oracle import SEEDS
from tests.cel.corpus import DRIVER, VIEW
from tests.cel.expressions import PORTABLE, generate

cel = pytest.importorskip("cel_expr_python.cel", reason="cel-expr-python has no wheel for this platform")

COUNT = 1500


@pytest.fixture(scope="module")
def their_verdict():
    from cel_expr_python.ext import ext_bindings, ext_optional, ext_strings

    extensions = [ext_bindings.ExtBindings(), ext_optional.ExtOptional(), ext_strings.ExtStrings()]
    environment = cel.NewEnv(variables={"device": cel.Type.DYN}, extensions=extensions)
    plain = {
        name: value
        for name, value in VIEW.read(("attributes", DRIVER)).items()
        if isinstance(value, int | str)
    }
    data = {"device": {"driver": DRIVER, "attributes": {DRIVER: plain}}}

    def verdict(expression):
        value = environment.compile(expression, disable_check=True).eval(data=data)
        return value.value() if value.type() == cel.Type.BOOL else "error"

    return verdict


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_generated_expressions_get_the_same_value(their_verdict, seed):
    tally, differing = Counter(), []
    for expression in generate(PORTABLE, seed, COUNT):
        try:
            selector = compile_selector(expression)
        except SelectorError:
            continue  # Kubernetes' types are stricter. tests/agreement covers what it refuses.
        try:
            ours = selector.matches(VIEW)
        except SelectorError:
            ours = "error"
        tally[ours] += 1
        if (theirs := their_verdict(expression)) != ours:
            differing.append((len(expression), expression, ours, theirs))
    assert not differing, "\n".join(map(str, sorted(differing)[:20]))
    assert min(tally[True], tally[False], tally["error"]) > COUNT / 10
