"""Classical hypotheses: a hidden Markov chain, or a hidden diffusion on a grid."""
