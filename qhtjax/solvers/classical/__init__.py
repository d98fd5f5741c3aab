"""Maps of one bin for a hidden classical process, whose state is a vector of probabilities."""
