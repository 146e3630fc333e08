"""PCA and truncated SVD: the options, the planner, the fit, the model and projection."""
