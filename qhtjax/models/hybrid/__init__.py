"""A quantum system driven by a hidden classical process."""
