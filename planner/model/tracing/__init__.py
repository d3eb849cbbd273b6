"""From a user's Python function to an expression."""
