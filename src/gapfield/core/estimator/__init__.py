"""The scikit-learn estimator and its data frame adapters."""
