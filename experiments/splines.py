"""The least ∫ u² that takes a chain of integrators from rest to rest through given points.

It comes from the Gram matrix, in so many digits that no closeness of the points matters.
"""

from decimal import Context, Decimal, localcontext
from math import comb, factorial

DIGITS = Context(prec=120)


class Spline:
    def __init__(self, order: int, times, values):
        # A condition is a time, and how many integrators lie between the input and its state.
        self.order, self.conditions, self.factor, self.whitened = order, [], [], []
        conditions = [(t, order - 1, value) for t, value in zip(times, values, strict=True)]
        conditions += [(times[-1], depth, 0.0) for depth in range(order - 1)]
        with localcontext(DIGITS):
            for t, depth, value in conditions:
                row, mean, variance = self._given_the_rest(Decimal(t), depth)
                self.conditions.append((Decimal(t), depth))
                self.factor.append([*row, variance.sqrt()])
                self.whitened.append((Decimal(value) - mean) / variance.sqrt())
            self.cost = float(sum(w * w for w in self.whitened))

    def at(self, t: float) -> tuple[float, float]:
        """The position, and the v for which moving it by d adds d² / v to the cost."""
        with localcontext(DIGITS):
            _, mean, variance = self._given_the_rest(Decimal(t), self.order - 1)
        return float(mean), float(variance)

    def covariance(self, s: float, t: float) -> float:
        """Moving the position at s by d moves that at t by d × this / v."""
        first, second = ((Decimal(time), self.order - 1) for time in (s, t))
        with localcontext(DIGITS):
            left, right = self._given_the_rest(*first)[0], self._given_the_rest(*second)[0]
            return float(gram(*first, *second) - dot(left, right))

    def _given_the_rest(self, t, depth):
        row = []
        for condition, lower in zip(self.conditions, self.factor, strict=True):
            row.append((gram(t, depth, *condition) - dot(row, lower[:-1])) / lower[-1])
        return row, dot(row, self.whitened), gram(t, depth, t, depth) - dot(row, row)


def dot(left, right):
    return sum(a * b for a, b in zip(left, right, strict=True))


def gram(s, i, t, j):
    """∫ (s − r)^i (t − r)^j dr / (i! j!), from 0 to the earlier of s and t."""
    if s > t:
        return gram(t, j, s, i)
    gaps = ((k, (t - s) ** (j - k) if k < j else 1) for k in range(j + 1))
    terms = (comb(j, k) * gap * s ** (i + k + 1) / (i + k + 1) for k, gap in gaps)
    return sum(terms) / (factorial(i) * factorial(j))
