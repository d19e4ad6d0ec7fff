"""A drawn traffic video to try the product on."""
