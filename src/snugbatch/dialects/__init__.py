"""Other tools' conventions: their files as records with our names, and our batches under their keys."""
