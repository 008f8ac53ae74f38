"""Derives the polynomials of the math library, and rewrites its `coefficients.py`. It needs mpmath.

Each is the shortest weighted least-squares fit on Chebyshev nodes that meets its tolerance, which is within a small
factor of the minimax polynomial. Coefficients are rounded from the lowest up, and the rest refitted after each.
"""

import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import mpmath
from mpmath import mp, mpf

OUTPUT = Path(__file__).parents[1] / "src/despina/language/extra/libdevice/coefficients.py"
PRECISIONS = {32: 24, 64: 53}
NODES = 120
mp.prec = 200


class Fit(NamedTuple):
    """`weight(t, value)` turns an error in the value into a relative error of what the library computes from it.

    `tolerance` bounds that in units of the format's rounding error.
    """

    name: str
    function: Callable[[mpf], mpf]
    low: float
    high: float
    weight: Callable[[mpf, mpf], mpf] = lambda t, value: 1 / value
    centre: float = 0.0
    tolerance: float = 0.25


def odd(name: str, function: Callable[[mpf], mpf], limit: float, tolerance: float = 0.25) -> Fit:
    """function(x) = x + x**3 * P(x**2)"""

    def remainder(t: mpf) -> mpf:
        return (function(mp.sqrt(t)) / mp.sqrt(t) - 1) / t

    return Fit(name, remainder, 0, limit**2, lambda t, value: t / (1 + t * value), tolerance=tolerance)


def erfcx(x: mpf) -> mpf:
    return mp.exp(x * x) * mp.erfc(x)


def scaled_erfcx(q: mpf) -> mpf:
    x = 3 * (1 + q) / (1 - q)
    return (1 + 2 * x) * erfcx(x) - 1


def erfinv_ratio(w: mpf) -> mpf:
    """erfinv(x) / x, where w = -log(1 - x**2)."""
    x = mp.sqrt(-mp.expm1(-w))
    log_complement = -w - mp.log1p(x)
    return mp.findroot(lambda y: mp.log(mp.erfc(y)) - log_complement, mp.sqrt(w)) / x


def stirling_remainder(t: mpf) -> mpf:
    x = 1 / mp.sqrt(t)
    return x * (mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2)


def hankel(order: int, t: mpf) -> mpmath.mpc:
    """P + iQ in J + iY = (P + iQ) * exp(i * (x - order * pi / 2 - pi / 4)) * sqrt(2 / (pi * x)), at t = 1 / x."""
    x = 1 / t
    return mp.hankel1(order, x) * mp.expj(order * mp.pi / 2 + mp.pi / 4 - x) * mp.sqrt(mp.pi * x / 2)


def bessel_fits(order: int) -> Iterator[Fit]:
    def over_power(function: Callable[[int, mpf], mpf]) -> Callable[[mpf], mpf]:
        return lambda t: function(order, mp.sqrt(t)) / mp.sqrt(t) ** order

    def regular_part(order: int, x: mpf) -> mpf:
        return mp.bessely(order, x) - 2 / mp.pi * (mp.log(x) * mp.besselj(order, x) - order / x)

    def absolute(t: mpf, value: mpf) -> int:
        return 1 + order

    yield Fit(f"j{order}", over_power(mp.besselj), 0, 16, absolute, centre=8)
    yield Fit(f"y{order}", over_power(regular_part), 0, 16, absolute, centre=8)
    yield Fit(f"hankel_p{order}", lambda t: hankel(order, mp.sqrt(t)).real, 0, 1 / 16)
    yield Fit(f"hankel_q{order}", lambda t: hankel(order, mp.sqrt(t)).imag / mp.sqrt(t), 0, 1 / 16, lambda t, _: t**0.5)
    yield Fit(f"i{order}", over_power(mp.besseli), 0, 81)
    yield Fit(
        f"i{order}_far", lambda t: mp.besseli(order, 1 / t) * mp.exp(-1 / t) / mp.sqrt(t), 0, 1 / 9, centre=1 / 16
    )


def fits(bits: int) -> Iterator[Fit]:
    yield Fit("expm1", lambda t: (mp.expm1(t) - t) / t**2, -0.41, 0.41, lambda t, _: t * t / mp.expm1(t))
    yield Fit("log1p", lambda t: (mp.log1p(t) - t) / t**2, -0.2929, 0.4143, lambda t, _: t * t / mp.log1p(t), 0, 0.6)
    # `pow` multiplies the error of this one by the logarithm of its result.
    yield Fit(
        "atanh_tail",
        lambda t: (2 * mp.atanh(mp.sqrt(t)) / mp.sqrt(t) - 2 - 2 * t / 3) / t**2,
        0,
        0.0295,
        lambda t, _: t * t * 2 ** (6 if bits == 32 else 9),
    )
    yield odd("sinh", mp.sinh, 1)
    yield odd("tanh", mp.tanh, 0.625)
    yield odd("sin", mp.sin, 1)
    yield Fit("cos", lambda t: (mp.cos(mp.sqrt(t)) - 1) / t, 0, 1, lambda t, value: t / (1 + t * value))
    yield odd("atan", mp.atan, 1, 0.5)
    yield odd("asin", mp.asin, 0.5625)
    yield Fit("erf", lambda t: mp.erf(mp.sqrt(t)) / mp.sqrt(t) - 1, 0, 1, lambda t, value: 1 / (1 + value))
    if bits == 32:
        yield Fit("log2_erfc", lambda t: mp.log(mp.erfc(t), 2), 1, 4, lambda t, _: mp.erfc(t), centre=1)
    yield Fit("erfcx", scaled_erfcx, -1, 1, lambda t, value: 1 / (1 + value), tolerance=0.5)
    yield Fit("erfinv", erfinv_ratio, 0, 5, centre=2, tolerance=0.5)
    # The float nearest to 1 gives the first of these values of w, and the smallest subnormal the second.
    near, far = (16, 104) if bits == 32 else (36.5, 745)
    for name, first, last in (("erfinv_tail", 5, near), ("erfcinv_tail", near, far)):
        low, high = last**-0.5, first**-0.5
        yield Fit(
            name, lambda t: erfinv_ratio(t**-2) * t, low, high, centre=round((low + high) * 8) / 16, tolerance=0.5
        )
    yield Fit("lgamma_at_1", lambda t: mp.loggamma(1 + t) / t, -0.5, 0.5)
    yield Fit("lgamma_at_2", lambda t: mp.loggamma(2 + t) / t, -0.5, 2, centre=0.5)
    yield Fit("stirling", stirling_remainder, 0, 1 / 16, lambda t, _: mp.sqrt(t))
    yield Fit("inverse_gamma", lambda t: (mp.rgamma(1 + t) - 1) / t, -0.5, 0.5, lambda t, value: t / (1 + t * value))
    for order in (0, 1):
        yield from bessel_fits(order)


def least_squares(points: list[mpf], basis: list[mpf], targets: list[mpf]) -> Iterator[tuple[list[mpf], mpf]]:
    """Ever longer P that bring `basis * P(points)` near `targets`, each with its largest residual.

    It projects on the polynomials that are orthogonal over the points, which a three-term recurrence generates.
    """
    polynomial, earlier_polynomial, earlier_basis, earlier_norm = [mpf(1)], [], [0] * len(points), mp.inf
    total: list[mpf] = []
    while True:
        norm = mp.fdot(basis, basis)
        share = mp.fdot(basis, targets) / norm
        targets = [target - share * value for target, value in zip(targets, basis)]
        total = [old + share * new for old, new in zip([*total, 0], polynomial)]
        yield total, max(map(abs, targets))
        shift = mp.fdot(points, [value * value for value in basis]) / norm
        ratio = norm / earlier_norm
        following_basis = [(t - shift) * now - ratio * before for t, now, before in zip(points, basis, earlier_basis)]
        columns = zip([0, *polynomial], [*polynomial, 0], [*earlier_polynomial, 0, 0])
        following = [raised - shift * now - ratio * before for raised, now, before in columns]
        earlier_polynomial, earlier_basis, earlier_norm = polynomial, basis, norm
        polynomial, basis = following, following_basis


def solve(fit: Fit, precision: int) -> list[float]:
    nodes = [fit.low + (fit.high - fit.low) * mp.sinpi(mpf(2 * k + 1) / (4 * NODES)) ** 2 for k in range(NODES)]
    values = [fit.function(t) for t in nodes]
    basis = [mpf(fit.weight(t, value)) for t, value in zip(nodes, values)]
    points, targets = [t - fit.centre for t in nodes], [weight * value for weight, value in zip(basis, values)]
    allowed = fit.tolerance * 2.0**-precision
    length = next(len(found) for found, error in least_squares(points, basis, targets) if error < allowed)
    coefficients = []
    for remaining in range(length, 0, -1):
        lowest = next(found[0] for found, _ in least_squares(points, basis, targets) if len(found) == remaining)
        with mp.workprec(precision):
            lowest = +lowest
        coefficients.append(float(lowest))
        targets = [target - lowest * value for target, value in zip(targets, basis)]
        basis = [value * t for value, t in zip(basis, points)]
    print(f"{fit.name}: {length} coefficients, error {float(max(map(abs, targets))) * 2.0**precision:.2f}")
    return coefficients


def main() -> None:
    lines = [
        '"""Written by tools/fit_polynomials.py, which says what each polynomial approximates."""',
        "",
        "# (name, bits): (centre, the coefficients of the powers of the distance from it, lowest first)",
        "# fmt: off",
        "POLYNOMIALS: dict[tuple[str, int], tuple[float, tuple[float, ...]]] = {",
    ]
    for bits, precision in PRECISIONS.items():
        for fit in fits(bits):
            numbers = " ".join(f"{number:.9g}," if bits == 32 else f"{number!r}," for number in solve(fit, precision))
            lines.append(f'    ("{fit.name}", {bits}): ({float(fit.centre)}, (')
            lines += textwrap.wrap(
                numbers, 120, initial_indent=" " * 8, subsequent_indent=" " * 8, break_on_hyphens=False
            )
            lines.append("    )),")
    with mp.workprec(1400):
        digits = f"{int(mp.ldexp(2 / mp.pi, 1280)):0320x}"
    lines += ["}", "", "# The first 1,280 bits of 2 / pi.", "TWO_OVER_PI = int("]
    lines += [f'    "{part}"' for part in textwrap.wrap(digits, 80)]
    lines[-1] += ","
    OUTPUT.write_text("\n".join([*lines, "    16,", ")", ""]))


if __name__ == "__main__":
    main()
