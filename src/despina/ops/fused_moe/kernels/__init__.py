"""The kernels around the experts' GEMMs. An *assignment* is one of a token's `top_k` choices, numbered row by row."""
