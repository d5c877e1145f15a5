"""The loader: position in the epoch, resume state and prefetching."""
