"""The places where a kernel can run. Each implements `base.Backend`, and `selection` chooses one for a launch."""
