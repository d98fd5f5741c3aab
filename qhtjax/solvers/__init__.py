"""One-bin maps and the diffrax solvers. Nothing here knows a model.

Time is measured in steps throughout: operators arrive scaled by the step, and a current's outcome
is `u = dY/√dt`, whose noise has variance 1.
"""
