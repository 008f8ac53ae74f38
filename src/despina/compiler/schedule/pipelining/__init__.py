"""Software pipelining: loads run ahead of their uses, by `cp.async` or from a producer warp."""
