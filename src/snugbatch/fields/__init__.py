"""What a sample is made of."""
