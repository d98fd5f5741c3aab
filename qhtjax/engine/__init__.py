"""The time loop, its noise, batching, and the GPU kernel."""
