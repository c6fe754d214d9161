"""Scale search and rounding of weights."""
