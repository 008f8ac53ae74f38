"""Where each element of a tile lives, as linear maps over the bits of its index."""
