"""Agreement with the answers of Kubernetes' own parser, apart from the stated departures."""

import json
import math
import re
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import pytest

from jobctl import Quantity, QuantityError

LINES = Path(__file__).with_name("vectors.jsonl").read_bytes().splitlines()
ROWS = [json.loads(line) for line in LINES]


def has_digits(row):
    return re.match(r"\s*[+-]?\.?[0-9]", row["input"])


def is_padded(row):
    return row["input"] != row["input"].strip()


def was_echoed(row):
    """Kubernetes printed the input back, although a canonical form never looks like that."""
    odd = re.search(r"^\+|^-?0[0-9]|\.|E[+-]?[0-9]|e\+|e-?0", row["input"])
    return row["canonical"] == row["input"] and odd


def lost_its_suffix(row):
    exact = Fraction(row["decimal"])
    return row["format"] == "DecimalSI" and exact and exact % 10**21 == 0


def away_from_zero(number):
    return math.ceil(number) if number > 0 else math.floor(number)


def parse(text):
    try:
        return Quantity(text)
    except QuantityError:
        return None


ACCEPTED = [row for row in ROWS if row["ok"] and has_digits(row)]


def test_every_row_is_read():
    assert len(ROWS) == 1500


def test_what_kubernetes_refuses_is_refused():
    refused = [row["input"] for row in ROWS if not row["ok"] and not is_padded(row)]
    assert refused
    assert [text for text in refused if parse(text) is not None] == []


def test_values_agree():
    for row in ACCEPTED:
        assert Quantity(row["input"]).as_decimal() == Decimal(row["decimal"]), row


def test_canonical_forms_agree():
    for row in ACCEPTED:
        if not was_echoed(row) and not lost_its_suffix(row):
            assert str(Quantity(row["input"])) == row["canonical"], row


@pytest.mark.parametrize(("field", "scale"), [("value", 1), ("milli_value", 1000)])
def test_rounded_values_agree_and_negative_ones_round_away_from_zero_too(field, scale):
    for row in ACCEPTED:
        exact = Fraction(row["decimal"]) * scale
        trustworthy = row[field] is not None and exact >= 0
        expected = row[field] if trustworthy else away_from_zero(exact)
        assert getattr(Quantity(row["input"]), field) == expected, row


def test_surrounding_whitespace_is_trimmed():
    padded = [row["input"] for row in ROWS if is_padded(row)]
    assert any(parse(text) is not None for text in padded)
    for text in padded:
        assert parse(text) == parse(text.strip())


def test_input_with_no_digit_is_refused():
    digitless = [row["input"] for row in ROWS if row["ok"] and not has_digits(row)]
    assert digitless
    assert [text for text in digitless if parse(text) is not None] == []


def test_str_is_canonical_where_kubernetes_echoes_or_loses_the_suffix():
    departing = [row for row in ACCEPTED if was_echoed(row) or lost_its_suffix(row)]
    assert departing
    for row in departing:
        text = str(Quantity(row["input"]))
        assert re.fullmatch(r"0|-?[1-9][0-9]*(?<!000)([numkMGTPE]|e-?[1-9][0-9]*)?|.*[0-9].i", text)
        assert Quantity(text) == Decimal(row["decimal"])
