"""The public functions, a module for each topic. `xla_bridge` exports them."""
