"""kv-tools beside NIXL and Mooncake; see kv-peers(7)."""
