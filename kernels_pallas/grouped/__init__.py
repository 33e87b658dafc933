"""Products in which each run of rows has a weight of its own, as a mixture of experts needs."""
