"""Tests that every route must pass. A test class inherits them, and gives a `route` fixture."""
