"""Learning merges: count the words, then merge their most frequent pair again and again."""
