"""Explaining a log: `text` makes it readable, `errors` finds what was raised, and `causes` says why."""
