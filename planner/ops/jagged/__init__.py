"""What `planner.jagged` is made of: steps, composed of a few primitives on the host or on a GPU."""
