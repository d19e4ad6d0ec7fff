"""Makes the built-in bundles. Needs the `train` extra."""
