"""The model itself: loading, architectures, devices, hooks, prompts and the start context."""
