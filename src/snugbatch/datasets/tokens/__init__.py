"""Token sequences."""
