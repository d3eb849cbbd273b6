"""Memory-bound kernels that move, sort and reduce rows. Importing this package does not import the DSL."""
