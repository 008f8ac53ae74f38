"""The math library, under its other name."""

from despina.language.extra.libdevice import *  # noqa: F403
