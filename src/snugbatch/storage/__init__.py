"""The store on disk: Arrow shards and their manifest."""
