"""Running tasks on this machine or on Ray."""
