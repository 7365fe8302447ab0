"""What every layer shares: the registry, number types, thread count and errors."""
