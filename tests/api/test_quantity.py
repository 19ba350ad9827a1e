from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuslice.api.errors import BadInput
from gpuslice.api.quantity import format_quantity, milli, parse_quantity, whole


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("10Gi", 10 << 30),
        ("1.5Ki", 1536),
        ("80G", 80 * 10**9),
        ("1E", 10**18),
        ("1E3", 1000),
        ("-.5", Fraction(-1, 2)),
        ("250m", Fraction(1, 4)),
        ("0.1n", Fraction(1, 10**9)),
        (25, 25),
        (0.1, Fraction(1, 10)),
    ],
)
def test_quantities_are_read_exactly(text, value):
    assert parse_quantity(text) == value


@pytest.mark.parametrize("text", ["", "Gi", "1GB", "1 Gi", "1K", "1gi", "9" * 5000, "1\n", "nan"])
def test_anything_else_is_refused_with_an_example(text):
    with pytest.raises(BadInput, match="10Gi"):
        parse_quantity(text)


def test_an_absurd_exponent_that_kubernetes_accepts_is_cut_off_not_computed():
    assert 10**1000 < parse_quantity("1e999999999") < 10**2000
    assert parse_quantity("1e-999999999") == Fraction(1, 10**9)


def test_rounding_is_upwards():
    assert (whole("0.25"), milli("1500u")) == (1, 2)


@given(st.integers(-(10**30), 10**30), st.sampled_from([1, 1000, 10**9]))
def test_a_formatted_quantity_reads_back_the_same(number, divisor):
    assert parse_quantity(format_quantity(Fraction(number, divisor))) == Fraction(number, divisor)


def test_bytes_get_the_largest_suffix_that_divides_them():
    assert [format_quantity(n) for n in (0, 100, 10 << 30, 1536 << 20)] == ["0", "100", "10Gi", "1536Mi"]
