"""Fuzz the quantity parser against the grammar, written out plainly. This is not part of CI.

pip install atheris
python -m tests.fuzz.quantity -max_total_time=60
"""

import math
import pickle
import re
import sys
from fractions import Fraction

import atheris

with atheris.instrument_imports(include=["jobctl"]):
    import jobctl._values.hints  # noqa: F401
    from jobctl import Quantity, QuantityError

GRAMMAR = re.compile(
    r"([+-]?)([0-9]+\.?[0-9]*|\.[0-9]+)(?:([KMGTPE])i|[eE]([+-]?[0-9]+)|([numkMGTPE]?))"
)
POWERS = dict(zip(["n", "u", "m", "", *"kMGTPE"], range(-9, 19, 3), strict=True))


def expected(text):
    if len(text) > 256 or not (match := GRAMMAR.fullmatch(text.strip())):
        return None
    sign, number, binary, exponent, decimal = match.groups()
    if binary:
        amount = min(Fraction(number) * 1024 ** ("KMGTPE".index(binary) + 1), 2**63 - 1)
    elif abs(power := int(exponent) if exponent else POWERS[decimal]) <= 1000:
        amount = Fraction(number) * Fraction(10) ** power
    else:
        return None
    return Fraction(math.ceil(amount * 10**9), 10**9) * (-1 if sign == "-" else 1)


def fuzz(data):
    text = data.decode("utf-8", "surrogateescape")
    try:
        quantity = Quantity(text)
    except QuantityError as error:
        assert expected(text) is None
        assert len(str(error)) < 3000
        return
    assert quantity == expected(text) and hash(quantity) == hash(expected(text))
    assert pickle.loads(pickle.dumps(quantity)) == quantity
    if expected(printed := str(quantity)) is not None:  # Its text can pass a limit on input.
        assert Quantity(printed) == quantity


if __name__ == "__main__":
    atheris.Setup([*sys.argv, "-timeout=2", "-max_len=300"], fuzz)
    atheris.Fuzz()
