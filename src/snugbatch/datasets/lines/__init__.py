"""Images of text lines with their labels."""
