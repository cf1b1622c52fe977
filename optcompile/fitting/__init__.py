"""What follows a fit: its standard errors, and its profile intervals.

uncertainty.py          the entry: it checks a solution, and chooses how to find its covariance
covariance.py           from a dense Jacobian or Hessian, with robust losses, constraints and bounds
sparse_covariance.py    from a sparse Jacobian
each_fit.py             runs those for one fit, or for every fit of a batch
errors.py               `Uncertainty`, and propagation to tied unknowns and derived quantities
parts.py                what a report says of data sets and priors
report.py               the goodness of a fit, and printed tables
profiles.py             `Profile`: intervals, curves and contours, by name
crossings.py            the search for the end of an interval
"""
