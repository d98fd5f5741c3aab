"""Reading out a state from shots, with a test that is learnt from labelled ones."""
