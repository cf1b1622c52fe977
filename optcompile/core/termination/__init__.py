"""When a solve is over, and why. Read the modules in this order:

- `verdict`: the decision, as a table over named evidence. Every method with gradients uses it.
- `monitor`: watches an unconstrained method's steps, and proposes a point once they are small.
- `gradient_test`: gathers the evidence at that point, by a search along the Newton step.
- `newton_step`, `secants` and `conjugate_directions`: estimate that step from differences of the gradient.
- `plateaus` and `roots`: two further tests, by values alone, that follow any method.
"""
