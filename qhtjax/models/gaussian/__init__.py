"""Linear Gaussian systems, classical or quantum."""
