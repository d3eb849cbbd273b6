"""The routes that a product can take. Each module here has a `BACKEND` that follows `base.Backend`."""
