"""Running ordinary JAX code for one lane as a GPU kernel over many, with its arrays in registers.

The code is traced, and each of its arrays is written out as single numbers. So the kernel holds no
physics of its own, and takes any step that is short enough.
"""
