"""What the `xla-bridge` command finds out about an installation."""
