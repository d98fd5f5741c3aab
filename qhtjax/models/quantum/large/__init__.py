"""Running a quantum model with sparse operators, on kets or on density matrices."""
