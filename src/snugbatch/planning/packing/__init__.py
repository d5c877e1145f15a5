"""Groups samples into the rows of `Packed`."""
