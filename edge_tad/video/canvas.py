"""The size that every picture is squashed to, so that neither its own size nor its aspect can sway a score."""

WIDTH, HEIGHT = 384, 256
