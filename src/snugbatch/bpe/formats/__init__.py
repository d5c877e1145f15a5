"""The file formats. Each module reads text into a `Model`, and writes one or says why it cannot."""
