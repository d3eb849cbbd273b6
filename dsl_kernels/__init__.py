"""GPU kernels in the CuTe DSL. Importing this package does not import the DSL."""
