"""Text, records and images as people save them, and input cut into parts."""
