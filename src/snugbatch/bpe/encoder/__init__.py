"""The compiled encoder: a model as arrays, and the kernels that run it."""
