"""The few operators and states that examples need, as plain NumPy arrays.

Qubit operators use the basis (excited, ground). Oscillator levels count from 0.
"""

import numpy as np


def _constant(entries: list) -> np.ndarray:
    array = np.array(entries)
    array.flags.writeable = False
    return array


sigma_x = _constant([[0.0, 1.0], [1.0, 0.0]])
sigma_y = _constant([[0.0, -1.0j], [1.0j, 0.0]])
sigma_z = _constant([[1.0, 0.0], [0.0, -1.0]])
sigma_minus = _constant([[0.0, 0.0], [1.0, 0.0]])
sigma_plus = _constant([[0.0, 1.0], [0.0, 0.0]])
excited = _constant([1.0, 0.0])
ground = _constant([0.0, 1.0])


def destroy(dimension: int) -> np.ndarray:
    """The annihilation operator on the lowest `dimension` levels of an oscillator."""
    return np.diag(np.sqrt(np.arange(1.0, dimension)), 1)


def number(dimension: int) -> np.ndarray:
    """The number operator on the lowest `dimension` levels of an oscillator."""
    return np.diag(np.arange(float(dimension)))


def fock(dimension: int, level: int) -> np.ndarray:
    """The ket with `level` quanta."""
    if not 0 <= level < dimension:
        raise ValueError(f"`level` must be from 0 to {dimension - 1}, not {level}.")
    return np.eye(dimension)[level]
