"""What runs formulas: tracing, records, code generation, and the idioms of numba. It knows nothing of safety."""
