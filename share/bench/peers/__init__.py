"""kv-tools beside NIXL and Mooncake; see kv-performance(7)."""
