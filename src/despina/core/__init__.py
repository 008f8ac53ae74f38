"""Number types, targets, options and errors: what every other package shares."""
