"""The default scheme for large systems, in which operators are applied to the states.

Its stages are written once for kets and for density matrices, against `forms`.
"""
