"""What every build shares: one task a shard, problems collected, finished shards kept."""
