"""Shared by the tests: an independent reference, arrays with guarded surroundings, and checked calls."""
