"""The state at each time, given the whole record."""
