"""A solve under JAX transformations, and its derivatives by the implicit function theorem.

inline.py           the solve as a JAX function, with the rule that tells JAX how to differentiate it
sensitivity.py      the linear system for that derivative
linearization.py    the derivative of the optimality conditions, however the problem allows
"""
