"""What builds the extensions. It is not installed."""
