"""How close is right: distances in ULP, and values that carry a bound."""
