"""Speed and memory, each beside a peer in the same run. Run with `./dev bench`."""
