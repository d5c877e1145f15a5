"""Adapters for PyTorch and transformers."""
