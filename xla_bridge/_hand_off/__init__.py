"""The Python side of the executor in plugin/python/hand_off/: its targets and its hooks."""
