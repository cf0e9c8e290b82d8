"""The code behind ./dev and setup.py. Standard library only."""
