"""Reading a count as people write it. The page's `controls.js` reads it with the same pattern."""

import re

from despina.estimate.records import EstimateError

# Digits, which may be grouped in threes; a fraction; a unit. In "100.000" or "1.000k" the point may be either a
# decimal point or a thousands separator, so a fraction of three digits is no match.
PATTERN = r"(-?(?:[0-9]{1,15}|[1-9][0-9]{0,2}(?:[, _][0-9]{3}){1,4})(?:\.[0-9]{1,2})?) ?([kKmM]?)"
# Context lengths are quoted in powers of two: "128k" is 131,072.
UNITS = {"": 1, "k": 2**10, "m": 2**20}
HINT = "Write a whole number, such as 100000, 100,000 or 128k."


def read_count(what: str, text: str) -> int:
    if found := re.fullmatch(PATTERN, text.strip()):
        count = float(re.sub("[, _]", "", found[1])) * UNITS[found[2].lower()]
        if count.is_integer():
            return int(count)
    raise EstimateError(f"{what} is {text!r}. {HINT}")
